package retryhttp_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

func (s *site) retirements() (n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.events {
		if e.Outcome == retry.Retired {
			n++
		}
	}
	return n
}

func oneAttempt(o *retry.StandardOptions) { o.MaxAttempts = 1 }

func TestWhichFailuresRetireAConnection(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			reason, method string
			status         int
			option         func(*retry.StandardOptions)
			want           int64
		}{
			{"a Transient status", "GET", 503, oneAttempt, 1},
			{"of a request that is not retried", "POST", 502, noBackoff, 1},
			{"a throttle", "GET", 429, oneAttempt, 0},
			{"a Fatal status", "GET", 501, oneAttempt, 0},
			{"the user's Classify decides", "POST", 503, func(o *retry.StandardOptions) {
				o.MaxAttempts, o.Classify = 1, func(error) retry.Class { return retry.Throttle }
			}, 0},
			{"it is turned off", "POST", 503, func(o *retry.StandardOptions) { o.KeepConnections = true }, 0},
		} {
			s := serve(statuses(tt.status), tt.option)
			for range 5 {
				req := s.request(tt.method, strings.NewReader("payload"))
				if got := send(s.client, req); got.status != tt.status || req.Close {
					t.Errorf("%s: got %+v, and the request has Close %v", tt.reason, got, req.Close)
				}
			}
			if s.retirements() != tt.want || s.usedConns() != 1+tt.want {
				t.Errorf("%s: %d retirements, and %d connections", tt.reason, s.retirements(), s.usedConns())
			}
		}
	})
}

// About 200 connections are busy, and a quarter of them go to the sick replica. lab/replica has more such worlds.
func TestLargePoolLeavesASickReplica(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const healthy, sick = 1000, 4000 // calls
		start := time.Now()
		s := newSiteInMemory(t, false, func(n int, w http.ResponseWriter, r *http.Request) {
			if connNumber(r)%4 == 0 && time.Since(start) > healthy*time.Second/2000 {
				w.WriteHeader(503)
				return
			}
			time.Sleep(time.Duration(50+n*37%100) * time.Millisecond)
		})
		s.base.MaxIdleConnsPerHost = 1000
		quota := ratelimit.NewElastic()
		_ = quota.AddTokens(4000) // the savings of two seconds
		s.retryer = retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quota })
		var calls sync.WaitGroup
		var lost atomic.Int64
		for range healthy + sick {
			calls.Go(func() {
				if s.get().status != 200 {
					lost.Add(1)
				}
			})
			time.Sleep(time.Second / 2000)
		}
		calls.Wait()
		if lost.Load() > sick/8 {
			t.Errorf("%d calls of %d were lost", lost.Load(), sick)
		}
	})
}

func TestCallLeavesAConnectionThatIsSilent(t *testing.T) {
	for name, limit := range map[string]func(*site){
		"AttemptTimeout": func(s *site) {
			s.retryer = s.retryer.With(func(o *retry.StandardOptions) { o.AttemptTimeout = 2 * time.Second })
		},
		"ResponseHeaderTimeout": func(s *site) { s.base.ResponseHeaderTimeout = 2 * time.Second },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSiteInMemory(t, true, func(n int, _ http.ResponseWriter, r *http.Request) {
					if n > 1 && connNumber(r) == 1 {
						<-r.Context().Done()
					}
				})
				limit(s)
				s.want(s.get(), 200, 0, 1)
				s.want(s.get(), 200, 0, 4)
			})
		})
	}
}

func TestRequestMadeFromAResponseInheritsNoRetirement(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(503), oneAttempt)
		s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) { return s.base.RoundTrip(req.Clone(req.Context())) }))
		req := s.request("GET", nil)
		for range 5 {
			resp, err := s.client.Do(req)
			if err != nil {
				t.Fatal(err)
			}
			_, _ = io.Copy(io.Discard, resp.Body)
			resp.Body.Close()
			if req = resp.Request; req.Close || httptrace.ContextClientTrace(req.Context()) != nil {
				t.Fatalf("the response's request has Close %v, or a trace", req.Close)
			}
		}
		if s.retirements() != 1 {
			t.Errorf("%d retirements", s.retirements())
		}
	})
}

func TestStreamOutlivesTheRetirementOfItsConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSiteInMemory(t, true, func(_ int, w http.ResponseWriter, r *http.Request) {
			if r.Method == "GET" {
				w.WriteHeader(503)
				return
			}
			w.(http.Flusher).Flush()
			_, _ = io.Copy(w, r.Body)
		}, oneAttempt)
		r, w := io.Pipe()
		resp, err := s.client.Do(s.request("POST", r))
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		for range 5 {
			_, _ = io.WriteString(w, "x")
			s.get()
		}
		_ = w.Close()
		echo, err := io.ReadAll(resp.Body)
		wantEqual(t, "the error", err, nil)
		wantEqual(t, "the echo", string(echo), "xxxxx")
		wantEqual(t, "connections", s.usedConns(), 2)
	})
}

func TestUpgradeIsNotAskedToClose(t *testing.T) {
	var closing atomic.Int64 // the number of the request that had Close
	s := newSite(t, false, func(n int, w http.ResponseWriter, r *http.Request) {
		if r.Close {
			closing.Store(int64(n))
		}
		if r.Header.Get("Upgrade") == "" {
			w.WriteHeader(503)
			return
		}
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
		_, _ = io.CopyN(conn, buffered, 4)
	}, oneAttempt)
	for range 3 {
		s.get()
	}
	req := s.request("GET", nil)
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
	resp, err := s.client.Do(req)
	if err != nil || resp.StatusCode != 101 {
		t.Fatal(resp, err)
	}
	defer resp.Body.Close()
	s.get()
	_, _ = io.WriteString(resp.Body.(io.Writer), "ping")
	if echo, _ := io.ReadAll(resp.Body); string(echo) != "ping" || closing.Load() != 5 {
		t.Errorf("the echo is %q, and request %d had Close", echo, closing.Load())
	}
}

// An upload has reserved an HTTP/2 connection, and another request closes that before the upload has a stream.
func TestUploadThatAClosingConnectionTurnsAway(t *testing.T) {
	for _, anotherAtHand := range []bool{false, true} {
		for _, seekable := range []bool{false, true} {
			s := newSite(t, true, func(_ int, w http.ResponseWriter, r *http.Request) {
				_, _ = io.WriteString(w, strings.Join(r.Header["Signature"], ""))
				_, _ = io.Copy(w, r.Body)
			}, oneAttempt)
			s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
				req.Header.Add("Signature", "signed ")
				return s.base.RoundTrip(req)
			}))
			s.get()
			requests := int64(3)
			interfere := sync.OnceFunc(func() {
				closing := s.request("GET", nil)
				closing.Close = true
				send(s.Client(), closing)
				if anotherAtHand {
					send(s.Client(), s.request("GET", nil))
					requests++
				}
			})
			f := newFile(t, "payload")
			var body io.ReadCloser = f
			if !seekable {
				body = struct{ io.ReadCloser }{f}
			}
			got := send(s.client, s.request("POST", body).WithContext(whenGivenAConn(t.Context(), interfere)))
			s.want(got, 200, 0, requests)
			if got.body != "signed payload" || s.usedConns() != 2 {
				t.Errorf("the server got %q, over one of %d connections", got.body, s.usedConns())
			}
			f.wantClosedOnce(t)
		}
	}
}

func whenGivenAConn(ctx context.Context, f func()) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { f() }})
}
