package retryhttp_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// brokenRoute fails every request to /broken, and echoes the others.
func brokenRoute(_ int, w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/broken" {
		w.WriteHeader(503)
		return
	}
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

func (s *site) getBroken() {
	req := s.request("GET", nil)
	req.URL.Path = "/broken"
	send(s.client, req)
}

// makeRetirementDue fails three times: once to start the tracing, and twice more on the same connection.
func (s *site) makeRetirementDue() {
	for range 3 {
		s.getBroken()
	}
}

// beforeDials calls f before each of the base's dials, with the dial's number from 1. It returns their count.
func (s *site) beforeDials(f func(n int64) error) *atomic.Int64 {
	dials, dial := new(atomic.Int64), s.base.DialContext
	s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if err := f(dials.Add(1)); err != nil {
			return nil, err
		}
		return dial(ctx, network, addr)
	}
	return dials
}

func TestReplacingAConnectionStaysWithinTheBudget(t *testing.T) {
	const length, budget = 5 * time.Second, 20 + 5*5
	// The odd microsecond keeps new calls from arriving at the very instant at which the queue moves.
	const slow, verySlow = 300*time.Millisecond + time.Microsecond, 1800*time.Millisecond + time.Microsecond
	for name, tt := range map[string]struct {
		handshake, gap time.Duration
		key            func(*http.Request) string
	}{
		"slow handshakes":        {slow, 2 * time.Millisecond, nil},
		"very slow handshakes":   {verySlow, 20 * time.Millisecond, nil},
		"a quota for each route": {slow, 2 * time.Millisecond, func(req *http.Request) string { return req.URL.Path }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSiteInMemory(t, true, brokenRoute)
				s.client = &http.Client{Transport: retryhttp.NewTransport(s.base, func(o *retryhttp.Options) {
					o.Key = tt.key
					o.Retryer = func(string) *retry.Standard { return retry.NewStandard(s.watch, oneAttempt) }
				})}
				dials := s.beforeDials(func(int64) error { time.Sleep(tt.handshake); return nil })
				s.get()
				var calls sync.WaitGroup
				for i := range length / tt.gap {
					if i%4 > 0 {
						calls.Go(s.getBroken)
					} else {
						calls.Go(func() {
							if got := s.get(); got.status != 200 {
								t.Errorf("the healthy route: %+v", got)
							}
						})
					}
					time.Sleep(tt.gap)
				}
				calls.Wait()
				t.Logf("%d retirements, and %d dials", s.retirements(), dials.Load())
				if s.retirements() < 2 || dials.Load() > budget {
					t.Errorf("want at least 2 retirements, and at most %d dials", budget)
				}
			})
		})
	}
}

// More requests wait than the new connection takes, so one of them dials a second.
func TestGateStaysClosedDuringASecondDial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const handshake = 90 * time.Millisecond
		s := newSiteInMemory(t, true, func(n int, w http.ResponseWriter, r *http.Request) {
			time.Sleep(10 * time.Millisecond)
			brokenRoute(n, w, r)
		}, oneAttempt)
		dials := s.beforeDials(func(int64) error { time.Sleep(handshake); return nil })
		s.makeRetirementDue()
		s.getBroken()
		var calls sync.WaitGroup
		for range 300 {
			calls.Go(func() { s.get() })
		}
		time.Sleep(handshake)
		for range 40 {
			time.Sleep(2 * time.Millisecond)
			calls.Go(func() { s.get() })
		}
		calls.Wait()
		if dials.Load() > 5 {
			t.Errorf("%d dials", dials.Load())
		}
	})
}

func TestRequestsDoNotWaitLongForAnothersDial(t *testing.T) {
	hang := func() error { time.Sleep(30 * time.Second); return nil }
	refuse := func() error { return &net.OpError{Op: "dial", Err: errors.New("connection refused")} }
	for _, tt := range []struct {
		reason   string
		badDials int64
		dial     func() error
		want     time.Duration
	}{
		{"a dial that is refused passes the turn on", 1, refuse, 0},
		{"so does one that hangs, after a while", 1, hang, 100 * time.Millisecond},
		{"the patience doubles", 3, hang, 700 * time.Millisecond},
		{"the queue ends", 5, hang, 2 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newSiteInMemory(t, true, brokenRoute, oneAttempt)
			s.beforeDials(func(n int64) error {
				if n > 1 && n <= 1+tt.badDials {
					return tt.dial()
				}
				return nil
			})
			s.makeRetirementDue()
			s.getBroken()
			start := time.Now()
			var calls sync.WaitGroup
			for range 20 {
				calls.Go(func() { s.get() })
			}
			calls.Wait()
			if took := time.Since(start); took != tt.want {
				t.Errorf("%s: the calls took %v, want %v", tt.reason, took, tt.want)
			}
		})
	}
}

func TestPostThatTimesOutInTheQueueIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSiteInMemory(t, true, brokenRoute, oneAttempt)
		s.beforeDials(func(int64) error { time.Sleep(80 * time.Millisecond); return nil })
		s.makeRetirementDue()
		s.getBroken()
		var dialing sync.WaitGroup
		dialing.Go(func() { s.get() })
		synctest.Wait()

		ctx := retryhttp.WithOptions(t.Context(), func(o *retry.StandardOptions) { o.MaxAttempts, o.AttemptTimeout = 2, 50*time.Millisecond })
		body := newFile(t, "order")
		got := send(s.client, s.request("POST", struct{ io.ReadCloser }{body}).WithContext(ctx))
		dialing.Wait()
		if got.body != "order" {
			t.Errorf("got %+v", got)
		}
		body.wantClosedOnce(t)
	})
}

// compressing is a base that gzips each body as it is sent. Its request has no GetBody.
func compressing(base http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if req.Body == nil {
			return base.RoundTrip(req)
		}
		plain, err := io.ReadAll(req.Body)
		if err = errors.Join(err, req.Body.Close()); err != nil {
			return nil, err
		}
		r, w := io.Pipe()
		go func() {
			zipped := gzip.NewWriter(w)
			_, _ = zipped.Write(plain)
			w.CloseWithError(zipped.Close())
		}()
		req = req.Clone(req.Context())
		req.Body, req.GetBody, req.ContentLength = r, nil, -1
		return base.RoundTrip(req)
	})
}

func wantUnzipped(t *testing.T, got outcome, want string) {
	t.Helper()
	r, err := gzip.NewReader(strings.NewReader(got.body))
	if err != nil {
		t.Fatalf("got %+v", got)
	}
	if plain, err := io.ReadAll(r); string(plain) != want {
		t.Errorf("got %q and %v, want %q", plain, err, want)
	}
}

// The upload has chosen the connection, and is slow to take a stream. Nothing could send it again.
func TestRetirementWaitsForTheRequestsAheadOfIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const delay = 50 * time.Millisecond
		s := newSiteInMemory(t, true, brokenRoute, oneAttempt)
		s.over(compressing(s.base))
		s.getBroken()
		var upload sync.WaitGroup
		upload.Go(func() {
			req := s.request("POST", io.MultiReader(strings.NewReader("order")))
			wantUnzipped(t, send(s.client, req.WithContext(whenGivenAConn(t.Context(), func() { time.Sleep(delay) }))), "order")
		})
		synctest.Wait()
		start := time.Now()
		s.makeRetirementDue() // the third carries Close
		upload.Wait()
		if s.retirements() != 1 || time.Since(start) != delay {
			t.Errorf("%d retirements after %v, want 1 after %v", s.retirements(), time.Since(start), delay)
		}
	})
}

// closeConnection does what another user of the base may do at any time.
func (s *site) closeConnection() {
	req := s.request("GET", nil)
	req.Close = true
	send(s.Client(), req)
}

func TestReplacedBodyThatAClosingConnectionTurnsAway(t *testing.T) {
	for _, body := range []io.Reader{strings.NewReader("order"), newFile(t, "order")} {
		s := newSite(t, true, brokenRoute, oneAttempt)
		s.over(compressing(s.base)).get()
		got := send(s.client, s.request("POST", body).WithContext(whenGivenAConn(t.Context(), sync.OnceFunc(s.closeConnection))))
		s.want(got, 200, 0, 3)
		wantUnzipped(t, got, "order")
		if f, ok := body.(*file); ok {
			f.wantClosedOnce(t)
		}
	}
}

func TestPostThatIsTurnedAwayAfterItsDeliveryIsNotSentAgain(t *testing.T) {
	s := newSite(t, true, brokenRoute)
	s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) { // it mirrors each request
		send(s.Client(), req.Clone(req.Context()))
		ctx := httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { s.closeConnection() }})
		return compressing(s.base).RoundTrip(req.WithContext(ctx))
	}))
	got := send(s.client, s.request("POST", bytes.NewReader([]byte("order"))))
	if got.err == nil || s.requests.Load() != 2 {
		t.Errorf("got %+v after %d requests, want an error after the POST and the GET with Close", got, s.requests.Load())
	}
}

func TestShortDeadlineKeepsABusyConnection(t *testing.T) {
	for _, deadline := range []time.Duration{time.Microsecond, 200 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			s := newSiteInMemory(t, true, func(int, http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
			s.get()
			var calls sync.WaitGroup
			for i := range 300 {
				calls.Go(func() { s.get() })
				time.Sleep(5 * time.Millisecond)
				if i > 100 && i%10 == 0 {
					calls.Go(func() {
						ctx, cancel := context.WithTimeout(t.Context(), deadline)
						defer cancel()
						send(s.client, s.request("GET", nil).WithContext(ctx))
					})
				}
				time.Sleep(10 * time.Millisecond)
			}
			calls.Wait()
			if s.retirements() != 0 {
				t.Errorf("deadlines of %v brought %d retirements", deadline, s.retirements())
			}
		})
	}
}
