// Outage shows both halves of what retryquota does, beside plain retries.
//
// It sends a steady stream of calls to a real HTTP server on loopback. The server is first
// shut down and started again, which retryquota rides out. Later it answers 503 for a long
// time, and retryquota stops retrying.
package main

import (
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A phase is a stretch of the timeline, in rows of the chart.
type phase struct {
	state state
	rows  int
}

var timeline = []phase{{healthy, 2}, {stopped, 3}, {healthy, 5}, {failing, 13}, {healthy, 2}}

const callsPerRow = 100

func main() {
	if err := show(os.Stdout, 500*time.Millisecond); err != nil {
		log.Fatal(err)
	}
}

func show(w io.Writer, rowTime time.Duration) error {
	var states []state
	for _, p := range timeline {
		for range p.rows {
			states = append(states, p.state)
		}
	}
	fmt.Fprintf(w, "Sending %d calls every %v for %v, with up to 3 attempts each...\n\n", callsPerRow, rowTime, time.Duration(len(states))*rowTime)

	plain := newRun(states, rowTime, func(o *retry.StandardOptions) { o.RateLimiter, o.MaxHold = ratelimit.None, 0 })
	ours := newRun(states, rowTime, func(*retry.StandardOptions) {})
	var wg sync.WaitGroup
	wg.Go(plain.play)
	wg.Go(ours.play)
	wg.Wait()
	for _, r := range []*run{plain, ours} {
		if r.err != nil {
			return r.err
		}
	}

	const layout = "%6s  %-8s %-34s %s\n"
	fmt.Fprintf(w, layout, "", "", "plain retries", "retryquota")
	fmt.Fprintf(w, layout, "time", "server", "lost  requests", "lost  requests")
	for i, state := range states {
		fmt.Fprintf(w, layout, fmt.Sprintf("%.1fs", (time.Duration(i)*rowTime).Seconds()), state, plain.rows[i], ours.rows[i])
	}

	fmt.Fprintf(w, "\n%-32s %14s %11s\n", "", "plain retries", "retryquota")
	total := func(name string, in state, figure func(row) int) {
		fmt.Fprintf(w, "%-32s %14d %11d\n", name, plain.sum(in, figure), ours.sum(in, figure))
	}
	total("restart: calls", stopped, func(r row) int { return r.calls })
	total("restart: calls lost", stopped, func(r row) int { return r.lost })
	total("outage: calls", failing, func(r row) int { return r.calls })
	total("outage: requests", failing, func(r row) int { return r.requests })
	total("outage: refused by the quota", failing, func(r row) int { return r.refused })
	fmt.Fprintf(w, "\nA refused caller gets:\n  %v\n", ours.refusal)
	return nil
}

func (r row) String() string {
	return fmt.Sprintf("%4d  %4d %s", r.lost, r.requests, strings.Repeat("#", r.requests*6/callsPerRow))
}
