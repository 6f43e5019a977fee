package adapters

import (
	"flag"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

var loopback = flag.Bool("loopback", false, "overload the HTTP server on loopback and the real clock, which takes a minute")

// usefulShare sends 150% of its capacity to an HTTP server with a pool of workers, for 20 s. It
// returns the share of that capacity that went into answers which a client received meanwhile.
func usefulShare(t *testing.T, adaptive bool, listener net.Listener, base *http.Transport) float64 {
	const workers, work, length = 8, 100 * time.Millisecond, 20 * time.Second
	pool := make(chan struct{}, workers)
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		pool <- struct{}{} // whether or not the client is still there
		time.Sleep(work)
		<-pool
	})}
	go func() { _ = server.Serve(listener) }()
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive, o.AttemptTimeout = adaptive, time.Second })
	client := &http.Client{Timeout: 3 * time.Second, Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return r }
	})}

	var answers atomic.Int64
	var wg sync.WaitGroup
	for start, at := time.Now(), time.Duration(0); at < length; at += work / workers * 2 / 3 {
		time.Sleep(at - time.Since(start))
		wg.Go(func() {
			if resp, err := client.Get("http://" + listener.Addr().String()); err == nil {
				answers.Add(1)
				_ = resp.Body.Close()
			}
		})
	}
	share := float64(answers.Load()) / float64(workers*length/work)
	wg.Wait()
	base.CloseIdleConnections()
	if err := server.Shutdown(t.Context()); err != nil {
		t.Error(err)
	}
	return share
}

func TestOverloadedHTTPServerStaysUseful(t *testing.T) {
	measure := func(adaptive bool) (share float64) {
		base := &http.Transport{MaxIdleConnsPerHost: 100}
		if *loopback {
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			return usefulShare(t, adaptive, listener, base)
		}
		synctest.Test(t, func(t *testing.T) {
			listener := testserver.NewPipeListener()
			base.DialContext = listener.Dial
			share = usefulShare(t, adaptive, listener, base)
		})
		return share
	}
	on, off := measure(true), measure(false)
	t.Logf("%.0f%% of the capacity was useful, and %.0f%% without Adaptive", 100*on, 100*off)
	if on < 0.8 || off > 0.4 {
		t.Error("want at least 80%, and at most 40%")
	}
}
