package replica

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/retryquota/retryquota/retry"
)

// counting makes one attempt at each call, and adds the retirements to n.
func counting(n *atomic.Int64) func(*retry.StandardOptions) {
	return func(o *retry.StandardOptions) {
		o.MaxAttempts = 1
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Outcome == retry.Retired {
				n.Add(1)
			}
		}
	}
}

func unavailable(_, _ int64, w http.ResponseWriter, _ *http.Request) {
	answer(w, http.StatusServiceUnavailable)
}

// Every replica fails, at 500 calls a second, and a handshake takes 300 ms.
func TestHandshakesInAnOutage(t *testing.T) {
	length := time.Second
	if *full {
		length = 5 * time.Second
	} else {
		t.Parallel()
	}
	s := newService(t, true, 300*time.Millisecond, unavailable)
	defer s.stop()
	var retired atomic.Int64
	send := calling(retrying(pool(100), counting(&retired)), false, s.URL)
	send(t.Context())

	start := time.Now()
	var calls sync.WaitGroup
	underWay := make(chan struct{}, 200) // fewer than one connection takes, also on a machine that stalls
	for i := range length / (2 * time.Millisecond) {
		time.Sleep(time.Until(start.Add(i * 2 * time.Millisecond)))
		underWay <- struct{}{}
		calls.Go(func() {
			send(t.Context())
			<-underWay
		})
	}
	calls.Wait()
	handshakes, budget := s.conns.Load()-1, 20+int64(5*time.Since(start).Seconds())
	t.Logf("%d retirements, and %d handshakes", retired.Load(), handshakes)
	if retired.Load() == 0 || handshakes > budget {
		t.Errorf("want a retirement, and at most %d handshakes", budget)
	}
}

// A caller whose deadline is too short for a slow route shares a connection with calls that work.
func TestDeadlineKeepsAHealthyConnection(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{})
	s := newService(t, true, 0, func(_, _ int64, w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			close(arrived)
			<-r.Context().Done()
			panic(http.ErrAbortHandler)
		}
		answer(w, http.StatusOK)
	})
	defer s.stop()
	var retired atomic.Int64
	client := retrying(pool(100), counting(&retired))
	send := calling(client, false, s.URL)
	send(t.Context())

	ctx, expire := context.WithCancelCause(t.Context())
	var slow sync.WaitGroup
	slow.Go(func() { calling(client, false, s.URL+"/slow")(ctx) })
	<-arrived
	send(t.Context())
	time.Sleep(200 * time.Millisecond)
	expire(context.DeadlineExceeded)
	slow.Wait()
	send(t.Context())
	if retired.Load() != 0 {
		t.Error("the connection was retired")
	}
}

// That transport dials a connection just for a request with Close, and keeps the one that fails.
func TestXNetReportsNoRetirement(t *testing.T) {
	for _, wrapped := range []bool{false, true} {
		var onFirstConn atomic.Int64
		s := newService(t, true, 0, func(conn, request int64, w http.ResponseWriter, r *http.Request) {
			if conn == 0 {
				onFirstConn.Store(request)
			}
			unavailable(conn, request, w, r)
		})
		var base http.RoundTripper = &http2.Transport{TLSClientConfig: trusting.Clone()} //nolint:staticcheck // it is deprecated, but still in use
		if wrapped {
			base = cloning(base)
		}
		var retired atomic.Int64
		send := calling(retrying(base, counting(&retired)), false, s.URL)
		for range 5 { // the fourth has Close
			send(t.Context())
		}
		if retired.Load() != 0 || onFirstConn.Load() != 5 {
			t.Errorf("wrapped %v: %d retirements, and the first connection's last request was number %d", wrapped, retired.Load(), onFirstConn.Load())
		}
		s.stop()
	}
}
