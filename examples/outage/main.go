// Outage shows a retry storm, and the quota that stops it.
//
// It sends a steady stream of calls to a real HTTP server on loopback, which is healthy,
// then down, then healthy again. It does so twice at once: without a quota, and with one.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// The timeline, in rows of the chart.
const (
	rows        = 14
	downFrom    = 3
	downUntil   = 11
	callsPerRow = 200
)

func main() { show(os.Stdout, 500*time.Millisecond) }

func show(w io.Writer, rowTime time.Duration) {
	fmt.Fprintf(w, "Sending %d calls every %v for %v, with up to 3 attempts each...\n\n", callsPerRow, rowTime, rows*rowTime)
	var (
		without, with tally
		wg            sync.WaitGroup
	)
	wg.Go(func() { without.run(ratelimit.None, rowTime) })
	wg.Go(func() { with.run(ratelimit.NewElastic(), rowTime) })
	wg.Wait()

	const layout = "%6s  %-7s  %-30s  %s\n"
	fmt.Fprintln(w, "Requests that the server saw")
	fmt.Fprintf(w, layout, "time", "server", "without a quota", "with the quota")
	for row := range rows {
		state := "healthy"
		if isDown(row) {
			state = "DOWN"
		}
		at := fmt.Sprintf("%.1fs", (time.Duration(row) * rowTime).Seconds())
		fmt.Fprintf(w, layout, at, state, bar(without.seen[row].Load()), bar(with.seen[row].Load()))
	}

	fmt.Fprintf(w, "\n%-28s %15s %15s\n", "", "without a quota", "with the quota")
	for _, total := range []struct {
		name          string
		without, with *atomic.Int64
	}{
		{"calls", &without.calls, &with.calls},
		{"requests", &without.requests, &with.requests},
		{"requests while down", &without.whileDown, &with.whileDown},
		{"failed calls", &without.failed, &with.failed},
		{"retries refused by the quota", &without.refused, &with.refused},
	} {
		fmt.Fprintf(w, "%-28s %15d %15d\n", total.name, total.without.Load(), total.with.Load())
	}
	fmt.Fprintf(w, "\nA refused caller gets:\n  %v\n", with.refusal)
}

func isDown(row int) bool { return row >= downFrom && row < downUntil }

func bar(requests int64) string {
	return fmt.Sprintf("%4d %s", requests, strings.Repeat("#", int(requests*8/callsPerRow)))
}

// A tally is what one client and its server counted.
type tally struct {
	seen                                        [rows]atomic.Int64
	calls, requests, whileDown, failed, refused atomic.Int64
	refusal                                     error // the first
}

func (t *tally) run(quota retry.RateLimiter, rowTime time.Duration) {
	start := time.Now()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		row := min(int(time.Since(start)/rowTime), rows-1)
		t.requests.Add(1)
		if t.seen[row].Add(1); isDown(row) {
			t.whileDown.Add(1)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()

	base := &http.Transport{MaxConnsPerHost: 32, MaxIdleConnsPerHost: 32}
	client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) { o.Name, o.RateLimiter = "demo", quota })
		}
	})}
	defer client.CloseIdleConnections()

	var wg sync.WaitGroup
	for i := range rows * callsPerRow {
		time.Sleep(time.Until(start.Add(time.Duration(i) * rowTime / callsPerRow)))
		wg.Go(func() { t.count(get(client, server.URL)) })
	}
	wg.Wait()
}

func get(client *http.Client, url string) error {
	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return retryhttp.Stopped(resp)
}

func (t *tally) count(err error) {
	if t.calls.Add(1); err != nil {
		t.failed.Add(1)
	}
	if errors.As(err, new(retryquota.QuotaExceededError)) && t.refused.Add(1) == 1 {
		t.refusal = err
	}
}
