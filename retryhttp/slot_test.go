package retryhttp_test

import (
	"io"
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// There is one slot. A second call waits for it while the first fails, backs off and is retried.
func TestFailedAttemptKeepsItsSlot(t *testing.T) {
	reading := func(resp *http.Response) error {
		_, _ = io.ReadAll(resp.Body)
		return retryhttp.Check(resp)
	}
	for name, tt := range map[string]struct {
		fail  handler
		check func(*http.Response) error
	}{
		"a response":                  {fail: statuses(503)},
		"a response without a body":   {fail: answering(503, nil, "")},
		"a response that Check reads": {fail: statuses(503), check: reading},
		"no response":                 {fail: cut},
		"a timeout":                   {fail: func(_ int, _ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }},
	} {
		t.Run(name, func(t *testing.T) {
			bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
				for _, wrapped := range []bool{false, true} {
					paths := make(chan string, 3)
					s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
						paths <- r.URL.Path
						if n == 1 {
							time.Sleep(time.Millisecond) // so that the second call is waiting
							tt.fail(n, w, r)
						}
					}, func(o *retry.StandardOptions) {
						o.MaxInFlight, o.AttemptTimeout = 1, time.Minute
						o.Backoff = retry.BackoffFunc(func(int, error) (time.Duration, error) { return time.Second, nil })
					})
					var base http.RoundTripper = s.base
					if wrapped {
						base = roundTripFunc(s.base.RoundTrip)
					}
					s.over(base, func(o *retryhttp.Options) { o.Check = tt.check })

					var calls sync.WaitGroup
					for _, path := range []string{"/first", "/second"} {
						req := s.request("GET", nil)
						req.URL.Path = path
						calls.Go(func() { send(s.client, req) })
						synctest.Wait()
					}
					calls.Wait()
					got, want := []string{<-paths, <-paths, <-paths}, []string{"/first", "/first", "/second"}
					if !slices.Equal(got, want) {
						t.Errorf("wrapped %v: the server got %v, want %v", wrapped, got, want)
					}
				}
			})
		})
	}
}
