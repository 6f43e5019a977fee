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
	gap     time.Duration     // between one client's calls
	quota   retry.RateLimiter // nil for the default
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
	lost atomic.Int64 // GETs, and POSTs that were refused a connection
	cut  atomic.Int64 // POSTs that may have been handled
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

// traffic makes GETs and POSTs in turn, until ctx ends.
func (r *restart) traffic(ctx context.Context, l *tally) {
	base := &http.Transport{Protocols: withoutTLS(r.http2), DialContext: r.dial}
	defer base.CloseIdleConnections()
	client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = r.quota })
		}
	})}
	var calls sync.WaitGroup
	for i, due := 0, time.Now(); ctx.Err() == nil; i, due = i+1, due.Add(r.gap) {
		time.Sleep(time.Until(due))
		req, _ := http.NewRequestWithContext(context.WithoutCancel(ctx), []string{"GET", "POST"}[i%2], "http://site.test", strings.NewReader(rand.Text()))
		calls.Go(func() { l.note(send(client, req)) })
	}
	calls.Wait()
}

// run starts a client with each of the options, and returns how many calls each has lost.
func (r *restart) run(t *testing.T, options ...func(*retry.StandardOptions)) (lost []int64) {
	old := r.serve(t)
	tallies := make([]tally, len(options))
	var running sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	for i, option := range options {
		running.Go(func() { r.traffic(retryhttp.WithOptions(ctx, option), &tallies[i]) })
	}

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

	for i := range tallies {
		t.Logf("client %d: %d lost, and %d cut", i, tallies[i].lost.Load(), tallies[i].cut.Load())
		lost = append(lost, tallies[i].lost.Load())
	}
	if n := r.twice.Load(); n > 0 {
		t.Errorf("%d POSTs were handled twice", n)
	}
	return lost
}

// How many calls a real restart loses depends on the machine's speed. So these have attempts
// and tokens to spare, and none may be lost.
func TestRestart(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			addr := "127.0.0.1:" + testserver.FreePort(t)
			r := &restart{http2: http2, gap: 10 * time.Millisecond, quota: ratelimit.NewTokenRateLimit(1 << 30)}
			r.listen = func() net.Listener {
				listener, err := net.Listen("tcp", addr)
				if err != nil {
					t.Fatal(err)
				}
				return listener
			}
			r.dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, addr)
			}
			patient := func(o *retry.StandardOptions) { o.MaxAttempts, o.MaxBackoff = 1000, 200*time.Millisecond }
			if lost := r.run(t, patient, oneAttempt); lost[0] > 0 || lost[1] == 0 {
				t.Errorf("%d calls were lost with retries, and %d without", lost[0], lost[1])
			}
		})
	}
}

// The clients have the default quota, and the server is slow enough to be finishing calls while it refuses new ones.
func TestRestartInFakeTime(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var port atomic.Pointer[testserver.PipeListener]
				r := &restart{http2: http2, latency: 50 * time.Millisecond, gap: 2 * time.Millisecond}
				r.listen = func() net.Listener {
					port.Store(testserver.NewPipeListener())
					return port.Load()
				}
				r.dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
					return port.Load().Dial(ctx, network, addr)
				}
				lost := r.run(t, func(*retry.StandardOptions) {}, func(o *retry.StandardOptions) { o.MaxHold = 0 })
				if holding, plain := lost[0], lost[1]; plain < 50*max(holding, 1) {
					t.Error("holding did not lose 50 times fewer calls")
				}
				time.Sleep(time.Minute) // net/http lingers over some connections
			})
		})
	}
}
