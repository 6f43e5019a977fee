package retryhttp_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func TestPostIsSentOnceThroughABaseThatRedirects(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for next, status := range map[string]int{"http://" + closedPort(): 0, serve(statuses(429)).URL: 429} {
			for _, passesContext := range []bool{true, false} {
				s := serve(func(_ int, w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, next, http.StatusSeeOther) })
				s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
					if !passesContext {
						req = req.WithContext(t.Context())
					}
					return s.Client().Do(req)
				}))
				s.want(send(s.client, s.request("POST", strings.NewReader("order"))), status, retry.NotReplayable, 1)
			}
		}
	})
}

func TestPostIsSentOnceThroughABaseThatFailsOver(t *testing.T) {
	bothProtocols(t, func(_ *testing.T, serve serveFunc) {
		s := serve(cut)
		s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			send(s.Client(), req)
			req = req.Clone(req.Context())
			req.URL.Host = closedPort()
			return s.base.RoundTrip(req)
		}))
		s.want(send(s.client, s.request("POST", nil)), 0, retry.NotReplayable, 1)
	})
}

func TestPostIsRetriedThroughABaseThatDropsTheContext(t *testing.T) {
	for _, name := range []string{"refused", "TLS silent", "SOCKS failure", "HTTP2 refused stream"} {
		base := new(http.Transport)
		req, _ := http.NewRequest("POST", faults[name].fault(t, base), io.NewSectionReader(strings.NewReader("order"), 0, 5))
		got := send(&http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			return base.RoundTrip(req.WithContext(t.Context()))
		}), quickly)}, req)
		if reasonOf(got.err) != retry.AttemptsSpent {
			t.Errorf("%s: %v", name, got.err)
		}
	}
}

func TestStreamThatWasNotAskedForIsRetried(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
			if n < 3 {
				w.WriteHeader(503)
				return
			}
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		})
		s.base.ExpectContinueTimeout = time.Minute
		req := s.request("PUT", io.MultiReader(strings.NewReader("a stream")))
		req.Header.Set("Expect", "100-continue")
		got := send(s.client, req)
		s.want(got, 200, 0, 3)
		if got.body != "a stream" {
			t.Errorf("the server got %q", got.body)
		}
	})
}

// An HTTP/1 server that refuses a request and keeps the connection is sent the body all the same.
func TestStreamIsKeptFromAServerThatHasRefusedIt(t *testing.T) {
	t.Parallel()
	const refusal = "HTTP/1.1 503 Busy\r\nContent-Length: "
	for name, tt := range map[string]struct {
		first    string
		requests int64
	}{
		"without a body":                       {refusal + "0\r\n\r\n", 2},
		"with a body":                          {refusal + "4\r\n\r\nbusy", 2},
		"early hints, and no word on the body": {"HTTP/1.1 103 Early Hints\r\n\r\n", 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var requests atomic.Int64
			target := "http://" + listen(t, func(conn *net.TCPConn) {
				req, err := http.ReadRequest(bufio.NewReader(conn))
				if err != nil {
					return
				}
				if requests.Add(1) == 1 {
					_, _ = io.WriteString(conn, tt.first)
				} else {
					_, _ = io.WriteString(conn, "HTTP/1.1 100 Continue\r\n\r\n")
				}
				if body, err := io.ReadAll(req.Body); err == nil {
					_, _ = fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s", body)
				}
			})
			base := &http.Transport{ExpectContinueTimeout: 500 * time.Millisecond}
			req, _ := http.NewRequestWithContext(t.Context(), "PUT", target, io.MultiReader(strings.NewReader("a stream")))
			req.Header.Set("Expect", "100-continue")
			got := send(&http.Client{Transport: retryhttp.NewTransport(base, quickly)}, req)
			if got.body != "a stream" || requests.Load() != tt.requests {
				t.Errorf("got %+v after %d requests", got, requests.Load())
			}
		})
	}
}

func TestStreamFollowsContinueAtOnce(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s, start := serve(verifying(t, []byte("a stream"), 1)), time.Now()
		s.base.ExpectContinueTimeout = time.Minute
		req := s.request("PUT", io.MultiReader(strings.NewReader("a stream")))
		req.Header.Set("Expect", "100-continue")
		s.want(send(s.client, req), 200, 0, 1)
		if time.Since(start) > 0 {
			t.Errorf("it took %v", time.Since(start))
		}
	})
}

// The base begins to read the stream while the retryer is deciding.
func TestUnreadStreamGoesToTheAttemptThatCounts(t *testing.T) {
	for attempts := 1; attempts <= 2; attempts++ {
		synctest.Test(t, func(t *testing.T) {
			deciding, sent := make(chan struct{}, 2), make(chan string, 2)
			ctx := retryhttp.WithOptions(t.Context(), func(o *retry.StandardOptions) {
				o.MaxAttempts = attempts
				o.Observe = func(context.Context, retry.Event) {
					deciding <- struct{}{}
					synctest.Wait()
				}
			})
			req, _ := http.NewRequestWithContext(ctx, "PUT", "http://a.test", io.MultiReader(strings.NewReader("a stream")))
			send(&http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
				go func() {
					<-deciding
					body, _ := io.ReadAll(req.Body)
					sent <- string(body)
				}()
				return &http.Response{StatusCode: 503}, nil
			}))}, req)
			for _, want := range []string{"", "a stream"}[2-attempts:] {
				if got := <-sent; got != want {
					t.Errorf("of %d attempts, one sent %q, want %q", attempts, got, want)
				}
			}
		})
	}
}

func TestHopelessErrorsComeBackAsTheyAre(t *testing.T) {
	var attempts atomic.Int64
	counted := func(o *retryhttp.Options) { o.Admit = func(*http.Request) error { attempts.Add(1); return nil } }
	plain := httptest.NewServer(nil)
	defer plain.Close()
	req, _ := http.NewRequestWithContext(t.Context(), "GET", "https://"+plain.Listener.Addr().String(), nil)
	got := send(&http.Client{Transport: retryhttp.NewTransport(plain.Client().Transport, counted)}, req)
	if !errors.Is(got.err, http.ErrSchemeMismatch) || attempts.Swap(0) != 1 {
		t.Errorf("https to a plain port: %v", got.err)
	}

	invalidClient := errors.New(`oauth2: "invalid_client"`)
	base := roundTripFunc(func(*http.Request) (*http.Response, error) { return nil, invalidClient })
	_, err := retryhttp.NewTransport(base, counted).RoundTrip(req) //nolint:bodyclose // there is none
	if err != invalidClient || attempts.Load() != 1 {              //nolint:errorlint // it must not be wrapped
		t.Errorf("%v after %d attempts", err, attempts.Load())
	}
}

// In TLS 1.3 the rejection comes after the client's handshake. net/http may report only that it
// could not write, which is retried, but the attempt that shows the rejection is the last.
func TestRejectedCertificate(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(200))
		s.TLS.ClientAuth = tls.RequireAnyClientCert
		for range 10 {
			s.events = nil
			if got := s.get(); got.status != 0 {
				t.Fatalf("got %+v", got)
			}
			for _, e := range s.events {
				if strings.Contains(fmt.Sprint(e.Err), "certificate required") && e.Outcome != retry.Failed {
					t.Errorf("%v: %v", e.Outcome, e.Err)
				}
			}
		}
	})
}

// RetrieveError has the shape of the error of that name in golang.org/x/oauth2.
type RetrieveError struct{ Response *http.Response }

func (*RetrieveError) Error() string { return `oauth2: "some_code" "connection reset"` }

func TestTokenEndpointThatFails(t *testing.T) {
	for status, want := range map[int]int{400: 1, 401: 1, 429: 3, 500: 3, 501: 1, 503: 3} {
		for _, failure := range []error{
			&RetrieveError{&http.Response{StatusCode: status}},
			fmt.Errorf("oauth2: cannot fetch token: %d Status\nResponse: ", status),
		} {
			for _, method := range []string{"GET", "POST"} {
				attempts := 0
				req, _ := http.NewRequestWithContext(t.Context(), method, "http://a.test", nil)
				got := send(&http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
					attempts++
					return nil, failure
				}), quickly)}, req)
				if attempts != want || !errors.Is(got.err, failure) {
					t.Errorf("%s, %T with a %d: %d attempts", method, failure, status, attempts)
				}
			}
		}
	}
}

func TestDoDoesNotResendABodyThatFailed(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s, calls := serve(statuses(200)), 0
		_, err := retry.Do(t.Context(), retry.NewStandard(noBackoff), func(context.Context) (int, error) {
			calls++
			return 0, send(s.client, s.request("POST", io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrUnexpectedEOF)))).err
		})
		if calls != 1 || !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%v after %d calls", err, calls)
		}
	})
}

func TestDoAroundATransportDoesNotMultiply(t *testing.T) {
	s := newSite(t, false, statuses(503))
	_, err := retry.Do(t.Context(), retry.NewStandard(noBackoff), func(context.Context) (int, error) { return 0, s.get().err })
	s.want(outcome{err: err}, 0, retry.AttemptsSpent, 3)
}
