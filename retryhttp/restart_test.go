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
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A restartingServer counts the POSTs that it handles twice.
type restartingServer struct {
	addr   string
	server *http.Server
	posts  sync.Map
	twice  atomic.Int64
}

func (s *restartingServer) start(t *testing.T) {
	listener, err := net.Listen("tcp", s.addr)
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: s, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	s.addr, s.server = listener.Addr().String(), server
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

func (s *restartingServer) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	id, err := io.ReadAll(r.Body)
	if err != nil || r.Method != http.MethodPost {
		return
	}
	_, again := s.posts.LoadOrStore(string(id), true)
	if again {
		s.twice.Add(1)
	}
}

// A tally counts one client's lost calls.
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

// warm gives a retryer the savings of ten healthy seconds, without the wait.
func warm(o *retry.StandardOptions) { _ = o.RateLimiter.AddTokens(5000) }

// traffic sends 500 calls a second to target, GETs and POSTs in turn, until ctx ends.
func (l *tally) traffic(ctx context.Context, target string, http2 bool, option func(*retry.StandardOptions)) {
	base := &http.Transport{Protocols: new(http.Protocols)}
	base.Protocols.SetHTTP1(!http2)
	base.Protocols.SetUnencryptedHTTP2(http2)
	client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return retry.NewStandard(warm, option) }
	})}
	var calls sync.WaitGroup
	for i, start := 0, time.Now(); ctx.Err() == nil; i++ {
		time.Sleep(time.Until(start.Add(time.Duration(i) * 2 * time.Millisecond)))
		req, _ := http.NewRequest([]string{"GET", "POST"}[i%2], target, strings.NewReader(rand.Text()))
		calls.Go(func() { l.note(send(client, req)) })
	}
	calls.Wait()
}

// restart takes a server away for a second, and returns how many calls two clients lost.
func restart(t *testing.T, http2 bool) (byDefault, withoutHolding int64) {
	server := &restartingServer{addr: "127.0.0.1:0"}
	server.start(t)
	target, old := "http://"+server.addr, server.server

	var holding, plain tally
	var running sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	running.Go(func() { holding.traffic(ctx, target, http2, func(*retry.StandardOptions) {}) })
	running.Go(func() { plain.traffic(ctx, target, http2, func(o *retry.StandardOptions) { o.MaxHold = 0 }) })

	time.Sleep(300 * time.Millisecond)
	closed := make(chan struct{})
	old.RegisterOnShutdown(func() { close(closed) })
	running.Go(func() { _ = old.Shutdown(t.Context()) })
	<-closed
	time.Sleep(time.Second)
	server.start(t)
	time.Sleep(700 * time.Millisecond)
	stop()
	running.Wait()

	t.Logf("%d lost and %d cut; with MaxHold 0, %d and %d", holding.lost.Load(), holding.cut.Load(), plain.lost.Load(), plain.cut.Load())
	if n := server.twice.Load(); n > 0 {
		t.Errorf("%d POSTs were handled twice", n)
	}
	return holding.lost.Load(), plain.lost.Load()
}

func TestRestart(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			// A busy machine can stall the clients, which then send bursts and not a steady stream.
			for range 3 {
				if byDefault, withoutHolding := restart(t, http2); withoutHolding >= 50*max(byDefault, 1) {
					return
				}
			}
			t.Error("holding did not lose 50 times fewer calls")
		})
	}
}
