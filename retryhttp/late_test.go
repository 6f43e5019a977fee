package retryhttp_test

import (
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func readingCheck(resp *http.Response) error {
	_, err := io.ReadAll(resp.Body)
	return err
}

// The base ignores its context, so the retryer is handed a success after AttemptTimeout.
func TestPostIsNotRepeatedAfterALateSuccess(t *testing.T) {
	for name, check := range map[string]func(*http.Response) error{"the default Check": nil, "a Check that reads": readingCheck} {
		t.Run(name, func(t *testing.T) {
			bothProtocolsInFakeTime(t, func(_ *testing.T, serve serveFunc) {
				s := serve(statuses(200), func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
				s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
					defer synctest.Wait()
					defer time.Sleep(time.Second)
					return s.base.RoundTrip(req)
				}), func(o *retryhttp.Options) { o.Check = check })
				s.want(send(s.client, s.request("POST", strings.NewReader("order"))), 0, retry.NotReplayable, 1)
			})
		})
	}
}

func TestPostsThatAreAnsweredAroundTheTimeoutAreSentOnce(t *testing.T) {
	t.Parallel()
	const timeout = 20 * time.Millisecond
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		var handled sync.Map
		s := serve(func(n int, _ http.ResponseWriter, r *http.Request) {
			if _, again := handled.LoadOrStore(r.URL.RawQuery, true); again {
				t.Errorf("POST %s was handled twice", r.URL.RawQuery)
			}
			jitter := rand.New(rand.NewPCG(uint64(n), 1)).Int64N(int64(timeout / 5))
			time.Sleep(timeout*8/10 + time.Duration(jitter))
		}, func(o *retry.StandardOptions) { o.RateLimiter, o.MaxHold = ratelimit.NewTokenRateLimit(1<<20), 0 })
		s.base.MaxIdleConnsPerHost = 10
		ctx := retryhttp.WithOptions(t.Context(), func(o *retry.StandardOptions) { o.AttemptTimeout = timeout })
		var workers sync.WaitGroup
		var posts atomic.Int64
		for range 8 {
			workers.Go(func() {
				for range 25 {
					req := s.request("POST", strings.NewReader("order")).WithContext(ctx)
					req.URL.RawQuery = strconv.FormatInt(posts.Add(1), 10)
					send(s.client, req)
				}
			})
		}
		workers.Wait()
	})
}
