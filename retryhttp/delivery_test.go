package retryhttp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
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
		if s.want(got, 200, 0, 3); got.body != "a stream" {
			t.Errorf("the server got %q", got.body)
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

// In TLS 1.3 the rejection comes after the client's handshake. net/http now and then fails
// a write first, and reports only that, so only a rejection that is seen can be final.
func TestRejectedCertificate(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(200), func(o *retry.StandardOptions) { o.MaxAttempts = 30 })
		s.TLS.ClientAuth = tls.RequireAnyClientCert
		got := s.get()
		for i, e := range s.events {
			if rejected := strings.Contains(e.Err.Error(), "certificate required"); rejected != (i == len(s.events)-1) || reasonOf(got.err) != 0 {
				t.Errorf("attempt %d of %d: %v", i+1, len(s.events), e.Err)
			}
		}
	})
}

func TestDoAroundATransportDoesNotMultiply(t *testing.T) {
	s := newSite(t, false, statuses(503))
	_, err := retry.Do(t.Context(), retry.NewStandard(noBackoff), func(context.Context) (int, error) { return 0, s.get().err })
	s.want(outcome{err: err}, 0, retry.AttemptsSpent, 3)
}
