package retryhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// stall sends the headers, and then nothing until the client has gone.
func stall(w http.ResponseWriter, r *http.Request) {
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

// A countedBody has no lock, so the race detector sees any Read or Close that overlaps another.
type countedBody struct {
	io.ReadCloser
	closes, calls int
}

func (b *countedBody) Read(p []byte) (int, error) {
	defer func() { b.calls++ }()
	return b.ReadCloser.Read(p)
}

func (b *countedBody) Close() error {
	b.closes, b.calls = b.closes+1, b.calls+1
	return b.ReadCloser.Close()
}

// counting puts a wrapper beneath s's client, and returns the bodies that pass through it.
func (s *site) counting() *[]*countedBody {
	var bodies []*countedBody
	s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := s.base.RoundTrip(req)
		if err == nil {
			body := &countedBody{ReadCloser: resp.Body}
			resp.Body, bodies = body, append(bodies, body)
		}
		return resp, err
	}))
	return &bodies
}

func TestSlowBodyWithATrailer(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(func(_ int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Sum")
			w.WriteHeader(503)
			w.(http.Flusher).Flush()
			time.Sleep(150 * time.Millisecond)
			_, _ = io.WriteString(w, "busy")
			w.Header().Set("Sum", "4")
		}, func(o *retry.StandardOptions) { o.RetryCost = 300 }) // one retry, and then refusals
		bodies := s.counting()
		proxy := proxyTo(s)
		for _, get := range []func() (*http.Response, error){
			func() (*http.Response, error) { return s.client.Get(s.URL) },
			func() (*http.Response, error) {
				w := httptest.NewRecorder()
				proxy.ServeHTTP(w, httptest.NewRequest("GET", "/", nil))
				return w.Result(), nil
			},
		} {
			resp, err := get()
			if err != nil {
				t.Fatal(err)
			}
			body, err := io.ReadAll(resp.Body)
			resp.Body.Close()
			wantEqual(t, "the error", err, nil)
			wantEqual(t, "the body", string(body), "busy")
			wantEqual(t, "the trailer", resp.Trailer.Get("Sum"), "4")
		}
		for i, body := range *bodies {
			if len(*bodies) != 3 || body.closes != 1 {
				t.Errorf("body %d of %d was closed %d times", i, len(*bodies), body.closes)
			}
		}
	})
}

func TestReturnedResponseIsUntouched(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for status, reason := range map[int]retry.Reason{501: 0, 503: retry.QuotaExceeded} {
			s := serve(func(_ int, w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(status)
				stall(w, r)
			}, func(o *retry.StandardOptions) { o.RetryCost = 501 })
			bodies := s.counting()
			resp, err := s.client.Do(s.request("GET", nil))
			if err != nil {
				t.Fatal(err)
			}
			if body := (*bodies)[0]; body.calls > 0 || reasonOf(retryhttp.Stopped(resp)) != reason {
				t.Errorf("%d: %+v, and %v", status, body, retryhttp.Stopped(resp))
			}
			resp.Body.Close()
		}
	})
}

func TestConnectionIsFreeDuringBackoff(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, size := range []int{10, 100 << 10, 10 << 20} {
			written, paid := make(chan struct{}), make(chan struct{})
			s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
				if n == 1 {
					defer close(written)
					answering(503, headers("Retry-After", "30"), strings.Repeat("x", size))(n, w, r)
				}
			})
			s.base.MaxConnsPerHost = 1
			s.onEvent = func(e retry.Event) {
				if e.Outcome == retry.Retrying {
					close(paid)
				}
			}
			ctx, cancel := context.WithCancel(t.Context())
			var waiting sync.WaitGroup
			waiting.Go(func() { s.want(send(s.client, s.request("GET", nil).WithContext(ctx)), 0, retry.Canceled, 2) })
			await(t, "the retry to be paid for", paid)
			s.want(send(&http.Client{Transport: s.base, Timeout: 20 * time.Second}, s.request("GET", nil)), 200, 0, 2)
			await(t, "the first response to be over", written)
			cancel()
			waiting.Wait()
		}
	})
}

func TestQueueingForTokensHoldsNoConnection(t *testing.T) {
	t.Parallel()
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		const calls = 100
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait, o.Trickle = 20*time.Second, 0 })
		var seen sync.Map
		s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
			if _, retried := seen.LoadOrStore(r.URL.RawQuery, true); !retried {
				answering(503, nil, strings.Repeat("x", 100<<10))(n, w, r)
			}
		}, func(o *retry.StandardOptions) { o.RateLimiter, o.RetryCost = quota, 100 })
		s.base.MaxConnsPerHost = 4
		var wg sync.WaitGroup
		for i := range calls {
			wg.Go(func() {
				req := s.request("GET", nil)
				req.URL.RawQuery = strconv.Itoa(i)
				if got := send(s.client, req); got.status != 200 {
					t.Errorf("got %d, %v", got.status, got.err)
				}
			})
		}
		wg.Wait()
	})
}

func TestBodyOfARetryThatIsNeverSent(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			size      int
			pause     time.Duration // after each quarter
			complaint string
		}{{100 << 10, 0, ""}, {100 << 10, 200 * time.Millisecond, ""}, {1 << 20, 0, ""}, {1<<20 + 100<<10, 0, "too large"}, {12, time.Second, "too slow"}} {
			body := noise(tt.size)
			s := serve(func(_ int, w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(503)
				for quarter := range slices.Chunk(body, tt.size/4) {
					_, _ = w.Write(quarter)
					w.(http.Flusher).Flush()
					time.Sleep(tt.pause)
				}
			}, func(o *retry.StandardOptions) { o.RateLimiter = refusingAfterAQueue{} })
			for kind, base := range s.bases() {
				got := s.over(base).get()
				whole := got.body == string(body) && !strings.Contains(got.err.Error(), "to keep")
				what := fmt.Sprintf("%+v, %s", tt, kind)
				wantEqual(t, what+": the status", got.status, 503)
				wantEqual(t, what+": the reason", reasonOf(got.err), retry.QuotaExceeded)
				wantEqual(t, what+": the body is whole", whole, tt.complaint == "")
				if got.body == "" || !strings.HasPrefix(string(body), got.body) {
					t.Errorf("%s: the %d bytes are not the start of the body", what, len(got.body))
				}
				wantInText(t, got.err, tt.complaint)
			}
		}
	})
}

func TestErrorPageGoesThroughAProxyInAnOutage(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		page := string(noise(100 << 10))
		s := serve(answering(503, nil, page))
		s.retryer = retry.NewStandard()
		proxy := proxyTo(s)
		var clients sync.WaitGroup
		for range 100 {
			clients.Go(func() {
				w := httptest.NewRecorder()
				proxy.ServeHTTP(w, httptest.NewRequest("GET", "/", nil))
				if w.Code != 503 || w.Body.String() != page {
					t.Errorf("got %d, with %d bytes", w.Code, w.Body.Len())
				}
			})
			time.Sleep(10 * time.Millisecond)
		}
		clients.Wait()
	})
}

// Close does not interrupt net/http's Read of such a body.
func TestCompressedErrorBodyThatStalls(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for _, maxConns := range []int{0, 1} {
			held := make(chan time.Duration, 2)
			s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
				if start := time.Now(); n < 3 {
					maps.Copy(w.Header(), headers("Content-Encoding", "gzip", "Retry-After", "10"))
					w.WriteHeader(503)
					stall(w, r)
					held <- time.Since(start)
				}
			})
			s.base.MaxConnsPerHost = maxConns
			s.want(s.get(), 200, 0, 3)
			first, second := <-held, <-held
			if maxConns > 0 && first > time.Second {
				t.Errorf("with MaxConnsPerHost, the first response was open for %v", first)
			}
			if second > time.Second {
				t.Errorf("with MaxConnsPerHost %d, the second response was open for %v", maxConns, second)
			}
		}
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestStalledBodyIsInterruptedOverAnyBase(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for _, beginning := range []string{"", "<html>"} {
			s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
				if n%2 == 1 {
					w.WriteHeader(503)
					_, _ = io.WriteString(w, beginning)
					stall(w, r)
				}
			})
			for kind, base := range s.bases() {
				start := time.Now()
				if got := s.over(base).get(); got.status != 200 || time.Since(start) != 100*time.Millisecond {
					t.Errorf("%q, %s: got %+v after %v", beginning, kind, got, time.Since(start))
				}
			}
		}
	})
}

func TestBodyThatBeginsLateIsKept(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(func(_ int, w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(503)
			w.(http.Flusher).Flush()
			time.Sleep(300 * time.Millisecond)
			_, _ = io.WriteString(w, "busy")
		}, func(o *retry.StandardOptions) { o.RateLimiter = refusingAfterAQueue{} })
		for kind, base := range s.bases() {
			if got := s.over(base).get(); got.body != "busy" || reasonOf(got.err) != retry.QuotaExceeded {
				t.Errorf("%s: got %+v", kind, got)
			}
		}
	})
}

func TestStalledBodyDelaysTheRetryLittle(t *testing.T) {
	for _, tt := range []struct {
		length         int64
		deadline, want time.Duration
	}{
		{-1, time.Hour, 100 * time.Millisecond},
		{2 << 20, time.Hour, 100 * time.Millisecond},
		{10, time.Hour, time.Second},
		{10, 200 * time.Millisecond, 50 * time.Millisecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), tt.deadline)
			defer cancel()
			start := time.Now()
			got := send(&http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
				if time.Since(start) > 0 {
					return &http.Response{StatusCode: 200}, nil
				}
				return &http.Response{StatusCode: 503, ContentLength: tt.length, Body: io.NopCloser(readerFunc(func([]byte) (int, error) {
					<-req.Context().Done()
					return 0, req.Context().Err()
				}))}, nil
			}), quickly)}, stubRequest(ctx))
			if got.status != 200 || time.Since(start) != tt.want {
				t.Errorf("%+v: got %+v after %v", tt, got, time.Since(start))
			}
		})
	}
}

func TestAttemptContextEndsWithTheBody(t *testing.T) {
	for name, finish := range map[string]func(io.ReadCloser){
		"closed":          func(body io.ReadCloser) { body.Close() },
		"read to its end": func(body io.ReadCloser) { _, _ = io.ReadAll(body) },
	} {
		var attempt context.Context
		transport := retryhttp.NewTransport(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			attempt = req.Context()
			return &http.Response{StatusCode: 200, Body: io.NopCloser(strings.NewReader("text")), Request: req}, nil
		}))
		resp, err := transport.RoundTrip(httptest.NewRequestWithContext(t.Context(), "GET", "/", nil)) //nolint:bodyclose // up to finish
		if err != nil || attempt.Err() != nil {
			t.Fatal(errors.Join(err, attempt.Err()))
		}
		finish(resp.Body)
		if attempt.Err() == nil || resp.Request.Context().Err() != nil {
			t.Errorf("%s: the attempt's context has %v, and the request's %v", name, attempt.Err(), resp.Request.Context().Err())
		}
	}
}

func TestRequestOfAWrapperOutlivesTheBody(t *testing.T) {
	type key struct{}
	s := newSite(t, false, statuses(200))
	s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		return s.base.RoundTrip(req.Clone(context.WithValue(req.Context(), key{}, "the wrapper's")))
	}))
	resp, err := s.client.Do(s.request("GET", nil))
	if err != nil || resp.Body.Close() != nil {
		t.Fatal(err)
	}
	if resp.Request.Context().Value(key{}) == nil {
		t.Error("the wrapper's value is lost")
	}
	s.want(send(s.client, resp.Request), 200, 0, 2)
}

func TestLateResponses(t *testing.T) {
	for status, want := range map[int]struct{ status, attempts int }{200: {0, 3}, 400: {400, 1}, 503: {503, 3}} {
		synctest.Test(t, func(t *testing.T) {
			var bodies []*countedBody
			got := send(&http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
				time.Sleep(2 * time.Second)
				bodies = append(bodies, &countedBody{ReadCloser: http.NoBody})
				return &http.Response{StatusCode: status, Body: bodies[len(bodies)-1]}, nil
			}))}, stubRequest(retryhttp.WithOptions(t.Context(), func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })))
			wantEqual(t, fmt.Sprint("the status for a ", status), got.status, want.status)
			wantEqual(t, fmt.Sprint("attempts for a ", status), len(bodies), want.attempts)
			for _, body := range bodies {
				wantEqual(t, fmt.Sprint("closes of a ", status), body.closes, 1)
			}
		})
	}
}

func TestCancelingDuringBackoffClosesTheResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := &countedBody{ReadCloser: http.NoBody}
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(10*time.Second, cancel)
		got := send(&http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: 503, Header: headers("Retry-After", "30"), Body: body}, nil
		}))}, stubRequest(ctx))
		if got.status != 0 || body.closes != 1 {
			t.Errorf("got %+v, with the body closed %d times", got, body.closes)
		}
	})
}

func stubRequest(ctx context.Context) *http.Request {
	req, _ := http.NewRequestWithContext(ctx, "GET", "http://a.test", nil)
	return req
}
