package retryhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func TestWhatIsRetried(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			method, key string
			handler     handler
			status      int
			reason      retry.Reason
			requests    int64
			balance     uint
		}{
			{"GET", "", statuses(503, 503, 200), 200, 0, 3, 486},
			{"GET", "", statuses(408, 200), 200, 0, 2, 500},
			{"GET", "", statuses(501), 501, 0, 1, 500},
			{"GET", "", statuses(404), 404, 0, 1, 500},
			{"GET", "", statuses(503, 404), 404, 0, 2, 500},
			{"GET", "", statuses(429), 429, retry.AttemptsSpent, 3, 490},
			{"DELETE", "", statuses(502), 502, retry.AttemptsSpent, 3, 472},
			{"PUT", "", cut, 0, retry.AttemptsSpent, 3, 472},
			{"POST", "", statuses(500), 500, retry.NotReplayable, 1, 500},
			{"PATCH", "", statuses(503), 503, retry.NotReplayable, 1, 500},
			{"POST", "", cut, 0, retry.NotReplayable, 1, 500},
			{"PATCH", "", cut, 0, retry.NotReplayable, 1, 500},
			{"POST", "", statuses(429, 200), 200, 0, 2, 500},
			{"POST", "Idempotency-Key", statuses(500, 200), 200, 0, 2, 500},
			{"POST", "idempotency-key", statuses(500, 200), 200, 0, 2, 500},
			{"PATCH", "X-Idempotency-Key", cut, 0, retry.AttemptsSpent, 3, 472},
		} {
			s := serve(tt.handler)
			s.client.Timeout = time.Minute // which wraps the body
			req := s.request(tt.method, strings.NewReader("payload"))
			if tt.key != "" {
				req.Header[tt.key] = []string{"k"}
			}
			got := send(s.client, req)
			s.want(got, tt.status, tt.reason, tt.requests)
			what := fmt.Sprintf("%+v", tt)
			wantEqual(t, what+": the body", got.body, http.StatusText(tt.status))
			wantEqual(t, what+": tokens", s.quota.Remaining(), tt.balance)
			if tt.status != 0 {
				wantEqual(t, what+": connections", s.usedConns(), 1)
			}
		}
	})
}

func TestOutageIsContainedToItsHost(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		down, blip := serve(statuses(503)), serve(statuses(503, 200))
		down.base.MaxConnsPerHost, blip.URL = 20, "http://blip.test"
		bases := map[string]*http.Transport{"site.test": down.base, "blip.test": blip.base}
		client := &http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			return bases[req.URL.Host].RoundTrip(req)
		}))}
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() {
				if got := send(client, down.request("GET", nil)); got.status != 503 || got.body != "Service Unavailable" {
					t.Errorf("got %+v", got)
				}
			})
		}
		wg.Wait()
		if n := down.requests.Load(); n <= 1000 || n > 1040 {
			t.Errorf("%d requests, want 1001 to 1040", n)
		}
		blip.want(send(client, blip.request("GET", nil)), 200, 0, 2)
	})
}

func TestPostWithoutAConnectionIsRetried(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(func(_ int, w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
		var dials atomic.Int64
		s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			switch dials.Add(1) {
			case 1:
				return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
			case 2: // cut during the TLS handshake
				client, server := net.Pipe()
				return client, server.Close()
			}
			return new(net.Dialer).DialContext(ctx, network, addr)
		}
		got := send(s.client, s.request("POST", io.MultiReader(strings.NewReader("a stream"))))
		s.want(got, 200, 0, 1)
		if got.body != "a stream" {
			t.Errorf("the server got %q", got.body)
		}
	})
}

func TestHopelessRequestsGetOneAttempt(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		errDisk := errors.New("connection reset while reading the disk")
		failing := io.NopCloser(iotest.ErrReader(errDisk))
		for name, spoil := range map[string]func(*site, *http.Request){
			"an untrusted certificate": func(s *site, _ *http.Request) { s.base.TLSClientConfig = &tls.Config{} },
			"a name that does not exist": func(s *site, _ *http.Request) {
				s.base.DialContext = func(context.Context, string, string) (net.Conn, error) {
					return nil, &net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}
				}
			},
			"a bad scheme":          func(_ *site, r *http.Request) { r.URL.Scheme = "gopher" },
			"no host":               func(_ *site, r *http.Request) { r.URL.Host = "" },
			"a bad header":          func(_ *site, r *http.Request) { r.Header.Set("A", "b\n") },
			"a bad header name":     func(_ *site, r *http.Request) { r.Header["a b"] = []string{"c"} },
			"a bad method":          func(_ *site, r *http.Request) { r.Method = "G T" },
			"a body above its size": func(_ *site, r *http.Request) { r.ContentLength = 2 },
			"a body that fails":     func(_ *site, r *http.Request) { r.Body = failing },
			"a stream that fails":   func(_ *site, r *http.Request) { r.Body, r.GetBody = failing, nil },
		} {
			s := serve(statuses(200))
			req := s.request("PUT", strings.NewReader("payload"))
			spoil(s, req)
			got := send(s.client, req)
			if name == "a body above its size" { // net/http may report instead that it has closed the connection
				s.events = slices.DeleteFunc(s.events, func(e retry.Event) bool { return errors.Is(e.Err, net.ErrClosed) })
			}
			if got.err == nil || reasonOf(got.err) != 0 {
				t.Errorf("%s: got %v, want the base's error", name, got.err)
			}
			if len(s.events) != 1 || s.events[0].Outcome != retry.Failed {
				t.Errorf("%s: got the events %+v", name, s.events)
			}
		}
	})
}

func TestErrorBodiesDoNotBlock(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for name, write := range map[string]func(http.ResponseWriter, *http.Request){
			"small":   func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "busy") },
			"stalled": stall,
			"endless": func(w http.ResponseWriter, _ *http.Request) { endless(w) },
		} {
			var handlers sync.WaitGroup
			s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
				if n%3 != 0 {
					defer handlers.Done()
					w.WriteHeader(503)
					write(w, r)
				}
			})
			s.base.MaxConnsPerHost = 1
			for call := range int64(2) { // the second needs the first to have freed the connection
				handlers.Add(2)
				s.want(s.get(), 200, 0, 3*(call+1))
			}
			ended := make(chan struct{})
			go func() { handlers.Wait(); close(ended) }()
			await(t, "the "+name+" bodies to be closed", ended)
		}
	})
}

func TestRefusedRetryKeepsTheWholeBody(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, size := range []int{10, 200_000} {
			proceed, half := make(chan struct{}), strings.Repeat("0123456789", size/10)
			s := serve(func(_ int, w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(503)
				_, _ = io.WriteString(w, half)
				w.(http.Flusher).Flush()
				<-proceed
				_, _ = io.WriteString(w, half)
			}, func(o *retry.StandardOptions) { o.RetryCost = 501 })
			s.onEvent = func(retry.Event) { close(proceed) }
			got := s.get()
			s.want(got, 503, retry.QuotaExceeded, 1)
			if got.body != half+half {
				t.Errorf("%d bytes, want %d", len(got.body), 2*size)
			}
		}
	})
}

func TestRetryAfterOnTheWire(t *testing.T) {
	const later = "Fri, 15 Jan 2027 08:00:02 GMT"
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for value, want := range map[string]time.Duration{
			"2": 2 * time.Second, later: 2 * time.Second,
			"86400": -1, "99223372037": -1, strings.Repeat("9", 30): -1,
			"-5": 0, "": 0, "Thu, 01 Jan 1998 00:00:00 GMT": 0, "soon": 0,
		} {
			s := serve(func(_ int, w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Date", date)
				w.Header().Set("Retry-After", value)
				w.WriteHeader(503)
			}, func(o *retry.StandardOptions) { o.BaseDelay = time.Second })
			ctx, cancel := context.WithCancel(t.Context())
			s.onEvent = func(retry.Event) {
				if want >= 0 {
					cancel() // during the backoff
				}
			}
			got := send(s.client, s.request("GET", nil).WithContext(ctx))
			cancel()
			if want < 0 {
				s.want(got, 503, retry.HintTooLong, 1)
				continue
			}
			s.want(got, 0, retry.Canceled, 1)
			e := s.events[0]
			if e.Delay < max(want, 1) || e.Delay >= want+time.Second {
				t.Errorf("Retry-After %q: a wait of %v", value, e.Delay)
			}
			wantEqual(t, "the cost", e.Cost, 14)
			wantEqual(t, "tokens after the cancellation", s.quota.Remaining(), 500)
		}
	})
}

func TestWaitsAndDeadlines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := &http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: 503, Header: http.Header{"Retry-After": {"2"}}}, nil
		}))}
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		req, _ := http.NewRequestWithContext(ctx, "GET", "http://example.com", nil)
		start := time.Now()
		got := send(client, req)
		wantEqual(t, "the status", got.status, 503)
		wantEqual(t, "the reason", reasonOf(got.err), retry.Deadline)
		if waited := time.Since(start); waited < 2*time.Second || waited > 2400*time.Millisecond {
			t.Errorf("it took %v, want the second 503 after 2 s", waited)
		}
	})
}

func TestRetriesAfterTheLongestHintAreSpread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, waits := time.Now(), make([]time.Duration, 200)
		var clients sync.WaitGroup
		for i := range waits {
			clients.Go(func() {
				visit(t, retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
					if waits[i] = time.Since(start); waits[i] > 0 {
						return &http.Response{StatusCode: 200}, nil
					}
					return &http.Response{StatusCode: 429, Header: headers("Retry-After", "60")}, nil
				})), "http://a.test")
			})
		}
		clients.Wait()
		if first, last := slices.Min(waits), slices.Max(waits); first < time.Minute || last-first < 3*time.Second {
			t.Errorf("the retries came after %v to %v", first, last)
		}
	})
}

func TestBaseMayChangeEachAttempt(t *testing.T) {
	var sent []string
	req := stubRequest(t.Context())
	_, _ = countAttempts(roundTripFunc(func(r *http.Request) (*http.Response, error) {
		r.Header.Add("Signature", "s")
		r.URL.RawQuery += "key=k"
		sent = append(sent, fmt.Sprint(r.Header["Signature"], r.URL.RawQuery))
		return &http.Response{StatusCode: 503}, nil
	}), req)
	if !slices.Equal(sent, slices.Repeat([]string{"[s]key=k"}, 3)) {
		t.Errorf("sent %q", sent)
	}
	if len(req.Header) > 0 || req.URL.RawQuery != "" {
		t.Errorf("the caller's request has %v and %v", req.Header, req.URL)
	}
}

func TestSDKThatRetriesIsToldNotTo(t *testing.T) {
	for _, tt := range []struct {
		reason, method, count string
		handler               handler
		cost                  uint
		want                  string
	}{
		{"retried in vain", "POST", "0", statuses(429), 5, "false"},
		{"the quota refused", "POST", "0", statuses(429), 501, "false"},
		{"the server says otherwise", "POST", "1", answering(429, headers("X-Should-Retry", "true"), ""), 5, "false"},
		{"the retry met a failure that only the SDK retries", "POST", "0", statuses(429, 409), 5, "false"},
		{"the retry worked", "POST", "0", statuses(429, 200), 5, ""},
		{"a POST's 503 is left to the SDK", "POST", "0", statuses(503), 5, ""},
		{"so is a wait that is too long", "GET", "0", answering(429, headers("Retry-After", "3600"), ""), 5, ""},
		{"another client", "GET", "", statuses(429), 5, ""},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newSiteInMemory(t, false, tt.handler, func(o *retry.StandardOptions) { o.ThrottlingRetryCost = tt.cost })
			req := s.request(tt.method, strings.NewReader("a prompt"))
			if tt.count != "" {
				req.Header.Set("X-Stainless-Retry-Count", tt.count)
			}
			if got := send(s.client, req); got.status == 0 || got.header.Get("X-Should-Retry") != tt.want {
				t.Errorf("%s: got %+v", tt.reason, got)
			}
		})
	}
}

func TestSecretsStayOut(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, h := range []handler{statuses(503), cut} {
			s := serve(h)
			var log strings.Builder
			// A base that is itself a client puts the URL in its errors.
			transport := retryhttp.NewTransport(roundTripFunc(s.Client().Do), func(o *retryhttp.Options) {
				o.Retryer = func(host string) *retry.Standard {
					return retry.NewStandard(noBackoff, func(o *retry.StandardOptions) {
						o.Name, o.Observe = host, retry.LogObserver(slog.New(slog.NewTextHandler(&log, nil)))
					})
				}
			})
			req := s.request("GET", nil)
			req.URL.User, req.URL.RawQuery = url.UserPassword("s3cret", "s3cret"), "token=s3cret"
			resp, err := transport.RoundTrip(req)
			if err == nil {
				err = errors.Join(retryhttp.Stopped(resp), resp.Body.Close())
			}
			if err == nil || log.Len() == 0 {
				t.Errorf("nothing to look at: the error is %v, and the log has %d bytes", err, log.Len())
			}
			if text := fmt.Sprint(err, log.String()); strings.Contains(text, "s3cret") {
				t.Errorf("got %s", text)
			}
		}
	})
}

func TestRedirectsAreLeftToTheClient(t *testing.T) {
	bothProtocols(t, func(_ *testing.T, serve serveFunc) {
		s := serve(func(_ int, w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, "/next", http.StatusFound) })
		s.client.CheckRedirect = func(_ *http.Request, via []*http.Request) error {
			if len(via) == 2 {
				return http.ErrUseLastResponse
			}
			return nil
		}
		s.want(s.get(), 302, 0, 2)
	})
}

func TestSwitchingProtocols(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Minute} {
		s := newSite(t, false, func(_ int, w http.ResponseWriter, _ *http.Request) {
			conn, buffered, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.Copy(conn, buffered)
		}, func(o *retry.StandardOptions) { o.AttemptTimeout = timeout })
		req := s.request("GET", nil)
		req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
		resp, err := s.client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(resp.Body.(io.Writer), "ping")
		if half, ok := resp.Body.(interface{ CloseWrite() error }); !ok || half.CloseWrite() != nil {
			t.Error("the body cannot be half closed")
		}
		if echo, _ := io.ReadAll(resp.Body); string(echo) != "ping" || resp.Body.Close() != nil {
			t.Errorf("the echo is %q", echo)
		}
	}
}

func TestCloseIdleConnections(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(200))
		s.get()
		synctest.Wait() // HTTP/2 lets go of a finished stream a moment after its body has ended
		s.client.CloseIdleConnections()
		s.get()
		if s.usedConns() != 2 {
			t.Error("the connection was not closed")
		}
	})
}

func TestAttemptTimeoutBoundsOnlyTheHeaders(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		const timeout = 300 * time.Millisecond
		s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 1 {
				<-r.Context().Done()
				return
			}
			w.(http.Flusher).Flush()
			select {
			case <-r.Context().Done():
			case <-time.After(2 * timeout):
				_, _ = io.WriteString(w, "late")
			}
		}, func(o *retry.StandardOptions) { o.AttemptTimeout, o.MaxAttempts = timeout, 10 })
		got := s.get()
		wantEqual(t, "the body", got.body, "late")
		wantEqual(t, "the error", got.err, nil)
		wantIs(t, s.events[0].Err, context.DeadlineExceeded)
	})
}

func TestAdmit(t *testing.T) {
	errNoRoom := errors.New("connection reset, or so it would read")
	for admitted := range int64(2) {
		s := newSite(t, false, statuses(503))
		client := &http.Client{Transport: retryhttp.NewTransport(s.base, func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard { return retry.NewStandard(noBackoff, s.watch) }
			o.Admit = func(*http.Request) error {
				if s.requests.Load() == admitted {
					return errNoRoom
				}
				return nil
			}
		})}
		body := newFile(t, "payload")
		got := send(client, s.request("PUT", body))
		s.want(got, 0, 0, admitted)
		wantIs(t, got.err, errNoRoom)
		wantEqual(t, "the class", retry.Classify(got.err), retry.Fatal)
		wantEqual(t, "tokens", s.quota.Remaining(), 500)
		wantEqual(t, "the error names the 503", strings.Contains(got.err.Error(), "503"), admitted == 1)
		body.wantClosedOnce(t)
	}
}

func TestAdmitsDeadlineIsATimeout(t *testing.T) {
	client := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) {
		o.Admit = func(*http.Request) error { return fmt.Errorf("no room: %w", context.DeadlineExceeded) }
	})}
	var netErr net.Error
	if got := send(client, newSite(t, false, nil).request("GET", nil)); !errors.As(got.err, &netErr) || !netErr.Timeout() {
		t.Errorf("got %v", got.err)
	}
}

func TestEmptyIdempotencyKeyCountsForNothing(t *testing.T) {
	for other, want := range map[string]retry.Reason{"": retry.NotReplayable, "k": retry.AttemptsSpent} {
		s := newSite(t, false, statuses(503))
		for range 10 {
			req := s.request("POST", nil)
			req.Header = http.Header{"Idempotency-Key": {""}, "X-Idempotency-Key": {other}}
			if got := reasonOf(send(s.client, req).err); got != want {
				t.Fatalf("beside the key %q: %v", other, got)
			}
		}
	}
}

func TestNestedTransportsDoNotMultiply(t *testing.T) {
	for _, body := range []io.Reader{nil, newFile(t, "which only the outer one can rewind")} {
		s := newSite(t, false, statuses(503))
		outer := &http.Client{Transport: retryhttp.NewTransport(s.client.Transport)}
		req := s.request("PUT", body)
		req = req.WithContext(retryhttp.WithOptions(req.Context(), noBackoff))
		s.want(send(outer, req), 503, retry.AttemptsSpent, 3)
	}
}

func TestStoppedIsNotInherited(t *testing.T) {
	s := newSite(t, false, statuses(503, 503, 503, 200))
	resp, err := s.client.Do(s.request("GET", nil))
	if err != nil || resp.Body.Close() != nil {
		t.Fatal(err)
	}
	if retryhttp.Stopped(resp) == nil {
		t.Fatal("the first call did not stop")
	}
	s.want(send(s.client, resp.Request), 200, 0, 4)
	if retryhttp.Stopped(nil) != nil {
		t.Error("Stopped(nil) is not nil")
	}
}
