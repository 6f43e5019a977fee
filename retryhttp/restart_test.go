package retryhttp_test

import (
	"context"
	"crypto/rand"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A restart takes a server away for a second, 50 ms after two clients have begun to call it.
type restart struct {
	http2   bool
	latency time.Duration
	savings uint // what their quotas have earned before
	listen  func() net.Listener
	dial    func(ctx context.Context, network, addr string) (net.Conn, error)

	posts sync.Map
	twice atomic.Int64 // POSTs that were handled twice
}

func (r *restart) ServeHTTP(_ http.ResponseWriter, req *http.Request) {
	id, err := io.ReadAll(req.Body)
	time.Sleep(r.latency)
	if err != nil || req.Method != http.MethodPost {
		return
	}
	_, again := r.posts.LoadOrStore(string(id), true)
	if again {
		r.twice.Add(1)
	}
}

func (r *restart) serve(t *testing.T) *http.Server {
	server, listener := &http.Server{Handler: r, Protocols: withoutTLS(r.http2)}, r.listen()
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return server
}

// A tally is what became of one client's calls.
type tally struct {
	lost  atomic.Int64  // GETs, and POSTs that were refused a connection
	cut   atomic.Int64  // POSTs that may have been handled
	stall time.Duration // the most that a call was begun late
}

func (l *tally) note(got outcome) {
	switch {
	case got.status == http.StatusOK:
	case reasonOf(got.err) == retry.NotReplayable && !strings.Contains(got.err.Error(), "dial"):
		l.cut.Add(1)
	default:
		l.lost.Add(1)
	}
}

// traffic makes 500 calls a second, GETs and POSTs in turn, until ctx ends.
func (r *restart) traffic(ctx context.Context, l *tally) {
	base := &http.Transport{Protocols: withoutTLS(r.http2), DialContext: r.dial}
	defer base.CloseIdleConnections()
	quota := ratelimit.NewElastic()
	_ = quota.AddTokens(r.savings)
	client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quota })
		}
	})}
	var calls sync.WaitGroup
	for i, due := 0, time.Now(); ctx.Err() == nil; i, due = i+1, due.Add(2*time.Millisecond) {
		time.Sleep(time.Until(due))
		l.stall = max(l.stall, time.Since(due))
		req, _ := http.NewRequestWithContext(context.WithoutCancel(ctx), []string{"GET", "POST"}[i%2], "http://site.test", strings.NewReader(rand.Text()))
		calls.Go(func() { l.note(send(client, req)) })
	}
	calls.Wait()
}

// run reports whether the default options lost 50 times fewer calls than MaxHold 0, and the
// longest that the machine stalled.
func (r *restart) run(t *testing.T) (fewer bool, stall time.Duration) {
	old := r.serve(t)
	var holding, plain tally
	var running sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	running.Go(func() { r.traffic(ctx, &holding) })
	running.Go(func() {
		r.traffic(retryhttp.WithOptions(ctx, func(o *retry.StandardOptions) { o.MaxHold = 0 }), &plain)
	})

	time.Sleep(50 * time.Millisecond)
	closed := make(chan struct{})
	old.RegisterOnShutdown(func() { close(closed) })
	running.Go(func() { _ = old.Shutdown(t.Context()) })
	<-closed
	time.Sleep(time.Second)
	r.serve(t)
	time.Sleep(1200 * time.Millisecond)
	stop()
	running.Wait()

	t.Logf("%d lost and %d cut; with MaxHold 0, %d and %d; stalled for %v",
		holding.lost.Load(), holding.cut.Load(), plain.lost.Load(), plain.cut.Load(), holding.stall)
	if n := r.twice.Load(); n > 0 {
		t.Errorf("%d POSTs were handled twice", n)
	}
	return plain.lost.Load() >= 50*max(holding.lost.Load(), 1), holding.stall
}

// onLoopback returns a restart on a real port. Its clients have the savings of ten seconds of their traffic.
func onLoopback(t *testing.T, http2 bool) *restart {
	addr := "127.0.0.1:" + testserver.FreePort(t)
	return &restart{
		http2: http2, savings: 5000,
		listen: func() net.Listener {
			listener, err := net.Listen("tcp", addr)
			if err != nil {
				t.Fatal(err)
			}
			return listener
		},
		dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr)
		},
	}
}

func TestRestart(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// A machine that stalls makes the restart longer, so such a run is made again.
			fewer, stall := onLoopback(t, http2).run(t)
			for runs := 1; !fewer && stall > 20*time.Millisecond && runs < 4; runs++ {
				fewer, stall = onLoopback(t, http2).run(t)
			}
			if !fewer {
				t.Error("holding did not lose 50 times fewer calls")
			}
		})
	}
}

// The clients have no savings, and the server is slow enough to be finishing calls while it refuses new ones.
func TestRestartInFakeTime(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var port atomic.Pointer[testserver.PipeListener]
				r := &restart{http2: http2, latency: 50 * time.Millisecond}
				r.listen = func() net.Listener {
					port.Store(testserver.NewPipeListener())
					return port.Load()
				}
				r.dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
					return port.Load().Dial(ctx, network, addr)
				}
				if fewer, _ := r.run(t); !fewer {
					t.Error("holding did not lose 50 times fewer calls")
				}
				time.Sleep(time.Minute) // net/http lingers over some connections
			})
		})
	}
}
