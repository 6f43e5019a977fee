package chains

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A world is a chain in which A calls B, which calls C, and in which a retry by A saves a call.
type world struct {
	workers, calls int // each worker makes that many calls, one after another
	options        func(n int, o *retry.StandardOptions)
	timeOfB        time.Duration  // for its call to C; 0 for no limit
	newC           func() service // is called in the test's bubble
}

// lost returns how many of A's calls fail.
func (w world) lost(t *testing.T, links []link, signal bool) (lost int64) {
	synctest.Test(t, func(t *testing.T) {
		c := w.newC()
		call := chain{links: links, signal: signal, inMemory: true, options: w.options, tier: func(ctx context.Context, _ int, item string, next service) error {
			if next == nil {
				return c(ctx, item)
			}
			if w.timeOfB > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, w.timeOfB)
				defer cancel()
			}
			return next(ctx, item)
		}}.start(t)

		var failed atomic.Int64
		var wg sync.WaitGroup
		for worker := range w.workers {
			wg.Go(func() {
				for i := range w.calls {
					if call(t.Context(), strconv.Itoa(worker*w.calls+i)) != nil {
						failed.Add(1)
					}
				}
			})
		}
		wg.Wait()
		lost = failed.Load()
	})
	return lost
}

// onceForEvery returns a service that leaves the first request for every nth item to fail.
func onceForEvery(n int, fail func(context.Context) error) func() service {
	return func() service {
		var seen sync.Map
		return func(ctx context.Context, item string) error {
			number, _ := strconv.Atoi(item)
			if _, again := seen.LoadOrStore(item, true); again || number%n != 0 {
				return nil
			}
			return fail(ctx)
		}
	}
}

// limited returns a service that takes 20 requests a second, with a burst of 10, and asks the rest to wait.
func limited(wait time.Duration) func() service {
	const interval, burst = 50 * time.Millisecond, 10
	return func() service {
		var mu sync.Mutex
		var fullAt time.Time
		return func(context.Context, string) error {
			time.Sleep(10 * time.Millisecond)
			mu.Lock()
			defer mu.Unlock()
			backlog := max(time.Until(fullAt), 0)
			if backlog >= burst*interval {
				return throttle(wait)
			}
			fullAt = time.Now().Add(backlog + interval)
			return nil
		}
	}
}

func adaptiveCaller(n int, o *retry.StandardOptions) { o.Adaptive = n == 0 }

func TestSignalLosesNoCall(t *testing.T) {
	for name, w := range map[string]world{
		"C is slow once": {workers: 1, calls: 10, timeOfB: time.Second, newC: onceForEvery(1, func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		})},
		"C's wait is too long for B": {workers: 1, calls: 10, timeOfB: time.Second, newC: onceForEvery(1, func(context.Context) error {
			return throttle(2 * time.Second)
		})},
		"B's quota is empty": {workers: 4, calls: 50, options: emptyQuotaAt(1), newC: onceForEvery(50, func(context.Context) error {
			return errDown
		})},
		"A is a batch job":             {workers: 40, calls: 4, options: adaptiveCaller, newC: limited(0)},
		"A is a batch job, with hints": {workers: 40, calls: 4, options: adaptiveCaller, newC: limited(time.Second)},
	} {
		for _, protocol := range []string{"HTTP", "gRPC", "gRPC streams"} {
			t.Run(fmt.Sprint(name, "/", protocol), func(t *testing.T) {
				links := protocols[protocol][:2]
				with, without := w.lost(t, links, true), w.lost(t, links, false)
				t.Logf("of %d calls, %d are lost with the signal and %d without it", w.workers*w.calls, with, without)
				if with > 0 || without > 0 {
					t.Error("want none lost")
				}
			})
		}
	}
}

// A quiet B holds its last attempt for 2 s. If A's timeout is shorter, A retries before it has
// heard that B gave up, so the docs tell B to set a deadline or a shorter MaxHold.
func TestAQuietTierMustGiveUpBeforeItsCallerDoes(t *testing.T) {
	const timeoutOfA = time.Second
	for name, tt := range map[string]struct {
		maxHoldOfB, timeOfB time.Duration
		multiplies          bool
	}{
		"the defaults":      {maxHoldOfB: 2 * time.Second, multiplies: true},
		"a shorter MaxHold": {maxHoldOfB: timeoutOfA / 2},
		"a deadline":        {maxHoldOfB: 2 * time.Second, timeOfB: timeoutOfA * 9 / 10},
	} {
		// gRPC's unary calls need no advice, since they pass A's timeout on as B's deadline.
		for _, protocol := range []string{"HTTP", "gRPC streams"} {
			t.Run(name+"/"+protocol, func(t *testing.T) {
				var requests atomic.Int64
				world{
					workers: 1, calls: 1, timeOfB: tt.timeOfB,
					options: func(n int, o *retry.StandardOptions) {
						if n == 0 {
							o.AttemptTimeout = timeoutOfA
						} else {
							o.MaxHold = tt.maxHoldOfB
						}
					},
					newC: func() service {
						return func(context.Context, string) error { requests.Add(1); return errDown }
					},
				}.lost(t, protocols[protocol][:2], true)
				if n := requests.Load(); (n > 3) != tt.multiplies {
					t.Errorf("C got %d requests", n)
				}
			})
		}
	}
}
