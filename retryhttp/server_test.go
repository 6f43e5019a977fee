package retryhttp_test

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A site is a loopback server, and a client of it that retries without backoff.
type site struct {
	*httptest.Server
	t               *testing.T
	config          *http.Server
	base            *http.Transport
	client          *http.Client
	retryer         *retry.Standard
	quota           *ratelimit.TokenRateLimit
	requests, conns atomic.Int64

	mu     sync.Mutex
	events []retry.Event
	used   map[int]bool // the connections that have carried a request
	// onEvent, if set, is called with each event.
	onEvent func(retry.Event)
}

// A handler is told which request it has, from 1.
type handler func(n int, w http.ResponseWriter, r *http.Request)

type serveFunc func(handler, ...func(*retry.StandardOptions)) *site

// bothProtocols runs test over HTTP/1.1 and over HTTP/2, both with TLS.
func bothProtocols(t *testing.T, test func(*testing.T, serveFunc)) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			test(t, func(h handler, optFns ...func(*retry.StandardOptions)) *site { return newSite(t, http2, h, optFns...) })
		})
	}
}

// bothProtocolsInFakeTime is bothProtocols under synctest, with connections in memory and no TLS.
func bothProtocolsInFakeTime(t *testing.T, test func(*testing.T, serveFunc)) {
	for name, http2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				test(t, func(h handler, optFns ...func(*retry.StandardOptions)) *site {
					return newSiteInMemory(t, http2, h, optFns...)
				})
			})
		})
	}
}

func newSite(t *testing.T, http2 bool, h handler, optFns ...func(*retry.StandardOptions)) *site {
	s := unstartedSite(t, http2, h, optFns)
	s.Server = httptest.NewUnstartedServer(nil)
	s.Config, s.EnableHTTP2 = s.config, http2
	s.StartTLS()
	t.Cleanup(s.Close)
	s.base = s.Client().Transport.(*http.Transport)
	return s.over(s.base)
}

func newSiteInMemory(t *testing.T, http2 bool, h handler, optFns ...func(*retry.StandardOptions)) *site {
	s, listener := unstartedSite(t, http2, h, optFns), testserver.NewPipeListener()
	s.Server, s.config.Protocols = &httptest.Server{URL: "http://site.test"}, withoutTLS(http2)
	s.base = &http.Transport{Protocols: withoutTLS(http2), DialContext: listener.Dial}
	go func() { _ = s.config.Serve(listener) }()
	t.Cleanup(func() {
		synctest.Wait()
		_ = s.config.Close()
		time.Sleep(time.Minute) // net/http lingers over some connections
	})
	return s.over(s.base)
}

func withoutTLS(http2 bool) *http.Protocols {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(!http2)
	protocols.SetUnencryptedHTTP2(http2)
	return protocols
}

func unstartedSite(t *testing.T, http2 bool, h handler, optFns []func(*retry.StandardOptions)) *site {
	s := &site{t: t, used: map[int]bool{}, quota: ratelimit.NewTokenRateLimit(500), config: &http.Server{ErrorLog: log.New(io.Discard, "", 0)}}
	s.config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if (r.ProtoMajor == 2) != http2 {
			t.Errorf("the request came by %s", r.Proto)
		}
		s.mu.Lock()
		s.used[connNumber(r)] = true
		s.mu.Unlock()
		h(int(s.requests.Add(1)), w, r)
	})
	s.config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, int(s.conns.Add(1)))
	}
	s.retryer = retry.NewStandard(append([]func(*retry.StandardOptions){noBackoff, s.watch}, optFns...)...)
	return s
}

type connKey struct{}

// connNumber returns which connection r came by, from 1.
func connNumber(r *http.Request) int { return r.Context().Value(connKey{}).(int) }

// usedConns returns how many connections have carried a request. That may be fewer than conns: now
// and then net/http dials a spare one for HTTP/2, as it does for a plain client.
func (s *site) usedConns() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return int64(len(s.used))
}

// over gives s a new client, with the same retryer.
func (s *site) over(base http.RoundTripper, optFns ...func(*retryhttp.Options)) *site {
	s.client = &http.Client{Transport: retryhttp.NewTransport(base, append(optFns, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return s.retryer }
	})...)}
	return s
}

// bases returns s's base, as it is and behind a wrapper, which a Transport treats with more care.
func (s *site) bases() map[string]http.RoundTripper {
	return map[string]http.RoundTripper{"directly": s.base, "behind a wrapper": roundTripFunc(s.base.RoundTrip)}
}

func (s *site) checking(check func(*http.Response) error) *site {
	return s.over(s.base, func(o *retryhttp.Options) { o.Check = check })
}

func noBackoff(o *retry.StandardOptions) { o.BaseDelay, o.ThrottleBaseDelay = 0, 0 }

func (s *site) watch(o *retry.StandardOptions) {
	o.RateLimiter = s.quota
	o.Observe = func(_ context.Context, e retry.Event) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events = append(s.events, e)
		if s.onEvent != nil {
			s.onEvent(e)
		}
	}
}

// statuses answers with each code in turn, and then with the last for good.
func statuses(codes ...int) handler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		code := codes[min(n, len(codes))-1]
		w.WriteHeader(code)
		_, _ = io.WriteString(w, http.StatusText(code))
	}
}

// cut reads the request, and then drops the connection or resets the stream.
func cut(_ int, _ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	panic(http.ErrAbortHandler)
}

func (s *site) request(method string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.URL, body)
	if err != nil {
		s.t.Fatal(err)
	}
	return req
}

// An outcome is a call's, with its body read.
type outcome struct {
	status int
	header http.Header
	body   string
	err    error // the call's, or else what Stopped says
}

func send(client *http.Client, req *http.Request) outcome {
	resp, err := client.Do(req)
	if err != nil {
		return outcome{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return outcome{resp.StatusCode, resp.Header, string(body), errors.Join(err, retryhttp.Stopped(resp))}
}

func (s *site) get() outcome { return send(s.client, s.request(http.MethodGet, nil)) }

func reasonOf(err error) retry.Reason {
	var stop *retry.Error
	if errors.As(err, &stop) {
		return stop.Reason
	}
	return 0
}

// want checks a call's outcome. A status of 0 means an error.
func (s *site) want(got outcome, status int, reason retry.Reason, requests int64) {
	s.t.Helper()
	wantsNoError := status != 0 && reason == 0
	type summary struct {
		Status   int
		Reason   retry.Reason
		Requests int64
	}
	if diff := cmp.Diff(summary{status, reason, requests}, summary{got.status, reasonOf(got.err), s.requests.Load()}); diff != "" {
		s.t.Errorf("a call with the error %v (-want +got):\n%s", got.err, diff)
	}
	if wantsNoError && got.err != nil {
		s.t.Errorf("got the error %v", got.err)
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func await(t *testing.T, what string, done <-chan struct{}) {
	t.Helper()
	select {
	case <-done:
	case <-time.After(30 * time.Second):
		t.Errorf("gave up waiting for %s", what)
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantIs(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("got the error %v, want %v in it", err, target)
	}
}

func wantInText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want %q in its text", err, text)
	}
}
