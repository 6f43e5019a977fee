package retryhttp_test

import (
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func TestVouchingForAPost(t *testing.T) {
	bothProtocols(t, func(_ *testing.T, serve serveFunc) {
		for request, reason := range map[string]retry.Reason{
			"POST /search": 0, "POST /orders": retry.NotReplayable, "GET /orders": 0, "POST /vouched": 0,
		} {
			s := serve(statuses(503, 200))
			s.over(s.base, func(o *retryhttp.Options) {
				o.Idempotent = func(req *http.Request) bool { return req.URL.Path == "/search" }
			})
			method, path, _ := strings.Cut(request, " ")
			req := s.request(method, strings.NewReader("query"))
			req.URL.Path = path
			if path == "/vouched" {
				req.Header["Idempotency-Key"] = nil
			}
			if reason == 0 {
				s.want(send(s.client, req), 200, 0, 2)
			} else {
				s.want(send(s.client, req), 503, reason, 1)
			}
		}
	})
}

func TestWithOptions(t *testing.T) {
	attempts := func(n int) func(*retry.StandardOptions) { return func(o *retry.StandardOptions) { o.MaxAttempts = n } }
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(503))
		cheap := retryhttp.WithOptions(t.Context(), attempts(5), func(o *retry.StandardOptions) { o.RetryCost = 1 })
		s.want(send(s.client, s.request("GET", nil).WithContext(retryhttp.WithOptions(cheap, attempts(1)))), 503, retry.AttemptsSpent, 1)
		s.want(send(s.client, s.request("GET", nil).WithContext(retryhttp.WithOptions(cheap, attempts(10)))), 503, retry.AttemptsSpent, 11)
		s.want(s.get(), 503, retry.AttemptsSpent, 14)
		if got := s.quota.Remaining(); got != 500-9-2*14 {
			t.Errorf("the host's quota holds %d", got)
		}
	})
}

func TestKeyKeepsAFailingRouteToItself(t *testing.T) {
	t.Parallel()
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		var seen sync.Map
		s := serve(func(_ int, w http.ResponseWriter, r *http.Request) {
			_, retried := seen.LoadOrStore(r.URL.RawQuery, true)
			flakes := r.URL.Path == "/flaky" && !retried
			if r.URL.Path == "/broken" || flakes {
				w.WriteHeader(503)
			}
		})
		lost := func(key func(*http.Request) string) (n int) {
			seen.Clear()
			client := &http.Client{Transport: retryhttp.NewTransport(s.base, quickly, func(o *retryhttp.Options) { o.Key = key })}
			for i := range 1000 {
				req := s.request("GET", nil)
				req.URL.Path, req.URL.RawQuery = map[int]string{0: "/broken", 1: "/flaky"}[i%10], strconv.Itoa(i)
				if send(client, req).status != 200 && req.URL.Path != "/broken" {
					n++
				}
			}
			return n
		}
		if byHost, byRoute := lost(nil), lost(func(req *http.Request) string { return req.URL.Path }); byHost < 20 || byRoute > 0 {
			t.Errorf("other routes lost %d calls with a quota for the host, and %d with their own", byHost, byRoute)
		}
	})
}

func TestRetryersAreNamedAfterTheirKeys(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct{ key, name, want string }{{"search", "", "search"}, {"search", "own", "own"}, {"", "", "127.0.0.1:"}} {
			s := serve(statuses(503), func(o *retry.StandardOptions) { o.Name = tt.name })
			s.over(s.base, func(o *retryhttp.Options) { o.Key = func(*http.Request) string { return tt.key } })
			if err := s.get().err; !strings.Contains(err.Error(), `gave up on "`+tt.want) || !strings.HasPrefix(s.events[0].Name, tt.want) {
				t.Errorf("%+v: %v, in events of %q", tt, err, s.events[0].Name)
			}
		}
	})
}
