package recipes

import (
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

var errNotSent, errKeyInUse = errors.New("the proxy had no server"), errors.New("the key is in use")

// checkPOSTs is the recipe, for Options.Check.
func checkPOSTs(resp *http.Response) error {
	switch {
	case resp.StatusCode == 503 && neverArrived(resp):
		return retry.Mark(errNotSent, retry.Throttle)
	case resp.StatusCode == 409 && keyInUse(resp):
		return retry.After(retry.Mark(errKeyInUse, retry.Conflict), time.Second)
	}
	return retryhttp.Check(resp)
}

// These two stand for the signs that your proxy and your API give.
func neverArrived(resp *http.Response) bool { return bodyIs(resp, "no healthy upstream\n") }
func keyInUse(resp *http.Response) bool     { return bodyIs(resp, "key in use\n") }

func bodyIs(resp *http.Response, text string) bool {
	body, _ := io.ReadAll(resp.Body) // the caller still gets all of it
	return string(body) == text
}

func withRecipe(o *retryhttp.Options) { o.Check = checkPOSTs }

func TestPOSTsRideOutARestartBehindAProxy(t *testing.T) {
	const calls, gap, restart = 300, 5 * time.Millisecond, 1500 * time.Millisecond
	lostWith := func(optFns ...func(*retryhttp.Options)) (n int64) {
		synctest.Test(t, func(t *testing.T) {
			var (
				applied sync.Map
				lost    atomic.Int64
				wg      sync.WaitGroup
			)
			start := time.Now()
			transport := retryhttp.NewTransport(serve(t, func(w http.ResponseWriter, req *http.Request) {
				body, _ := io.ReadAll(req.Body)
				if time.Since(start) < restart {
					http.Error(w, "no healthy upstream", http.StatusServiceUnavailable)
				} else if _, twice := applied.LoadOrStore(string(body), true); twice {
					t.Errorf("order %s was applied twice", body)
				}
			}), optFns...)
			for i := range calls {
				wg.Go(func() {
					if post(t, transport, strconv.Itoa(i)) != http.StatusOK {
						lost.Add(1)
					}
				})
				time.Sleep(gap)
			}
			wg.Wait()
			n = lost.Load()
		})
		return n
	}
	if lost := lostWith(withRecipe); lost != 0 {
		t.Errorf("the recipe lost %d of %d", lost, calls)
	}
	if lost := lostWith(); lost != calls {
		t.Errorf("the default lost %d of %d, though it repeats no POST after a 503", lost, calls)
	}
}

func TestOtherAnswersToAPOSTAreFinal(t *testing.T) {
	for _, status := range []int{http.StatusServiceUnavailable, http.StatusConflict} {
		synctest.Test(t, func(t *testing.T) {
			requests := 0
			base := serve(t, func(w http.ResponseWriter, _ *http.Request) {
				requests++
				http.Error(w, "something else", status)
			})
			if got := post(t, retryhttp.NewTransport(base, withRecipe), "order"); got != status || requests != 1 {
				t.Errorf("got %d after %d requests, want %d after 1", got, requests, status)
			}
		})
	}
}

// An orders server does the work of each Idempotency-Key once. The connection of the request that
// starts the work breaks, and the work goes on.
type orders struct {
	work    time.Duration
	started atomic.Bool
	done    atomic.Bool
}

func (o *orders) handle(w http.ResponseWriter, req *http.Request) {
	_, _ = io.Copy(io.Discard, req.Body)
	switch {
	case req.Header.Get("Idempotency-Key") == "", o.done.Load():
	case !o.started.Swap(true):
		time.AfterFunc(o.work, func() { o.done.Store(true) })
		panic(http.ErrAbortHandler)
	default:
		http.Error(w, "key in use", http.StatusConflict)
	}
}

func TestAKeyInUseIsWaitedFor(t *testing.T) {
	attempts := func(n int) func(*retryhttp.Options) {
		return func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard {
				return retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = n })
			}
		}
	}
	type options = []func(*retryhttp.Options)
	for _, tt := range []struct {
		reason string
		work   time.Duration
		opts   options
		want   int
	}{
		{"without the recipe", 900 * time.Millisecond, nil, http.StatusConflict},
		{"the recipe", 900 * time.Millisecond, options{withRecipe}, http.StatusOK},
		{"slow work needs more attempts", 7 * time.Second, options{withRecipe, attempts(10)}, http.StatusOK},
	} {
		// On a connection that it has used before, net/http itself resends the POST. The 409 is then
		// the answer to our first attempt.
		for _, reused := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				server := &orders{work: tt.work}
				transport := retryhttp.NewTransport(serve(t, server.handle), tt.opts...)
				if reused {
					post(t, transport, "no order")
					synctest.Wait()
				}
				if got := post(t, transport, "order", "Idempotency-Key", "1"); got != tt.want {
					t.Errorf("%s (reused: %v): got %d, want %d", tt.reason, reused, got, tt.want)
				}
			})
		}
	}
}
