package window_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/window"
)

func TestWait(t *testing.T) {
	const room = 1050 * time.Millisecond // when a call at time 0 has left a window of 1 s
	for _, tt := range []struct {
		reason           string
		per              time.Duration
		maxWait, timeout time.Duration
		low, high        time.Duration
		errs             []error
	}{
		{"it waits for room, plus jitter", time.Second, time.Minute, time.Hour, room, room + 25*time.Millisecond, nil},
		{"jitter does not pass MaxWait", time.Second, room, time.Hour, room, room, nil},
		{"nor the deadline", time.Second, time.Minute, room + 1, room, room, nil},
		{"a longer wait fails at once", time.Second, room - 1, time.Hour, 0, 0, []error{budget.ExhaustedError{RetryAfter: room}}},
		{"a negative MaxWait is zero", time.Second, math.MinInt64, time.Hour, 0, 0, []error{budget.ExhaustedError{RetryAfter: room}}},
		{"so does one past the deadline", time.Second, math.MaxInt64, time.Second, 0, 0, []error{budget.ExhaustedError{RetryAfter: room}, context.DeadlineExceeded}},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := newLimiter(t, window.NewMemoryStore(), 1, tt.per, func(o *window.Options) { o.MaxWait = tt.maxWait })
			ctx, cancel := context.WithTimeout(t.Context(), tt.timeout)
			defer cancel()
			start := time.Now()
			err := errors.Join(l.Wait(ctx, "key", 1), l.Wait(ctx, "key", 1))
			if waited := time.Since(start); waited < tt.low || waited > tt.high {
				t.Errorf("%s: waited %v", tt.reason, waited)
			}
			if err != nil && tt.errs == nil {
				t.Errorf("%s: %v", tt.reason, err)
			}
			for _, want := range tt.errs {
				if !errors.Is(err, want) {
					t.Errorf("%s: %v does not match %v", tt.reason, err, want)
				}
			}
		})
	}
}

func mustWait(t *testing.T, l *window.Limiter, cost uint) {
	t.Helper()
	if err := l.Wait(t.Context(), "key", cost); err != nil {
		t.Errorf("a cost of %d: %v", cost, err)
	}
}

// distant returns a limiter whose store is 50 ms away.
func distant(t *testing.T, limit uint, per time.Duration) (*faulty, *window.Limiter) {
	f, _ := newFaulty(t, limit, func(window.Request) error { time.Sleep(50 * time.Millisecond); return nil })
	return f, newLimiter(t, f, limit, per)
}

func TestPollInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := newLimiter(t, window.NewMemoryStore(), 1, time.Millisecond, func(o *window.Options) { o.PollInterval, o.MaxJitter = time.Second, 0 }), time.Now()
		mustWait(t, l, 1)
		mustWait(t, l, 1)
		if time.Since(start) != time.Second {
			t.Errorf("waited %v", time.Since(start))
		}
	})
}

func TestFullMinuteIsWaitedOut(t *testing.T) {
	for _, weighted := range []bool{false, true} {
		for _, cost := range []uint{1, 100} {
			synctest.Test(t, func(t *testing.T) {
				l := newLimiter(t, window.NewMemoryStore(), 100, time.Minute, func(o *window.Options) { o.Weighted = weighted })
				mustWait(t, l, 100)
				mustWait(t, l, cost)
			})
		}
	}
}

func TestShortWindowsGiveTheirRate(t *testing.T) {
	for _, per := range []time.Duration{100 * time.Microsecond, 10 * time.Millisecond, 200 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			l, start := newLimiter(t, window.NewMemoryStore(), 1, per), time.Now()
			for range 201 {
				mustWait(t, l, 1)
			}
			if share := float64(200*per) / float64(time.Since(start)); share < 0.95 {
				t.Errorf("1 in %v: got %.3f of the rate", per, share)
			}
		})
	}
}

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := newLimiter(t, window.NewMemoryStore(), 10, time.Second), time.Now()
		var wg sync.WaitGroup
		served := make([]time.Duration, 100)
		for i := range served { // each waits again at once, behind the others
			wg.Go(func() {
				mustWait(t, l, 1)
				served[i] = time.Since(start)
				for range 9 {
					mustWait(t, l, 1)
				}
			})
			synctest.Wait()
		}
		wg.Wait()
		if !slices.IsSorted(served) || time.Since(start) > 105*time.Second {
			t.Errorf("all were done after %v, and first served at %v", time.Since(start), served)
		}
	})
}

func TestLargeCostIsNotStarved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(t, window.NewMemoryStore(), 100, time.Second)
		var wg sync.WaitGroup
		wg.Go(func() {
			for range 100 {
				mustWait(t, l, 1)
				time.Sleep(100 * time.Millisecond)
			}
		})
		time.Sleep(2 * time.Second)
		start := time.Now()
		mustWait(t, l, 95)
		if time.Since(start) > time.Second {
			t.Errorf("waited %v", time.Since(start))
		}
		wg.Wait()
	})
}

func TestWaitersShareRoundTrips(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := distant(t, 1000, time.Second)
		mustWait(t, l, 1000)
		start := time.Now()
		var wg sync.WaitGroup
		wg.Go(func() { mustWait(t, l, 1) })
		time.Sleep(100 * time.Millisecond)
		for range 4999 {
			wg.Go(func() { mustWait(t, l, 1) })
		}
		wg.Wait()
		if took := time.Since(start); took < 5*time.Second || took > 6*time.Second {
			t.Errorf("5,000 waiters at 1,000/s took %v", took)
		}
		if f.calls.Load() > 40 {
			t.Errorf("5,000 waiters took %d calls of the store", f.calls.Load())
		}
	})
}

func TestWaitersWhoLeaveHoldNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, l := distant(t, 50, time.Second)
		var (
			wg     sync.WaitGroup
			served atomic.Int64
		)
		start := time.Now()
		for i := range 1000 {
			wg.Go(func() {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				if i%5 > 0 {
					time.AfterFunc(time.Duration(i)*3*time.Millisecond, cancel)
				}
				if err := l.Wait(ctx, "key", 1); err == nil {
					served.Add(1)
				} else if i%5 == 0 || !errors.Is(err, context.Canceled) {
					t.Errorf("waiter %d: %v", i, err)
				}
			})
		}
		wg.Wait()
		if rate := float64(served.Load()) / time.Since(start).Seconds(); rate < 40 {
			t.Errorf("%d were served in %v", served.Load(), time.Since(start))
		}
	})
}

func TestRefusalForADeadlineIsNotRetried(t *testing.T) {
	for reason, ahead := range map[string]int{"refused at once": 0, "refused at the deadline, behind others": 5} {
		synctest.Test(t, func(t *testing.T) {
			l, quota := newLimiter(t, window.NewMemoryStore(), 1, time.Second), ratelimit.NewElastic()
			mustWait(t, l, 1)
			var wg sync.WaitGroup
			for range ahead {
				wg.Go(func() { mustWait(t, l, 1) })
			}
			synctest.Wait()
			r := retry.NewStandard(func(o *retry.StandardOptions) {
				o.RateLimiter, o.AttemptTimeout = quota, time.Duration(1+ahead)*500*time.Millisecond
			})
			attempts := 0
			_, err := retry.Do(t.Context(), r, func(ctx context.Context) (int, error) {
				attempts++
				return 0, l.Do(ctx, "key", func(context.Context) error { return nil })
			})
			if attempts != 1 || quota.Remaining() != 500 {
				t.Errorf("%s: %d attempts left %d tokens", reason, attempts, quota.Remaining())
			}
			if !errors.Is(err, context.DeadlineExceeded) || !errors.As(err, new(budget.ExhaustedError)) {
				t.Errorf("%s: got %v, want a refusal at the deadline", reason, err)
			}
			wg.Wait()
		})
	}
}

func TestOneRefusalEndsAllWhoCannotWaitThatLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, l := distant(t, 10, time.Second)
		mustWait(t, l, 10)
		ctx, cancel := context.WithTimeout(t.Context(), 1900*time.Millisecond)
		defer cancel()
		var (
			wg     sync.WaitGroup
			served atomic.Int64
		)
		start := time.Now()
		for range 200 {
			wg.Go(func() {
				var refusal budget.ExhaustedError
				switch err := l.Wait(ctx, "key", 1); {
				case err == nil:
					served.Add(1)
				case !errors.As(err, &refusal) || refusal.RetryAfter < 800*time.Millisecond:
					t.Errorf("with room in about a second: %v", err)
				}
			})
		}
		wg.Wait()
		if took := time.Since(start); served.Load() != 10 || took > 1300*time.Millisecond {
			t.Errorf("%d were served, and the last of the others was told after %v", served.Load(), took)
		}
	})
}

func TestRefusalOfALargerCostHoldsNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := newLimiter(t, window.NewMemoryStore(), 10, time.Minute), time.Now()
		mustWait(t, l, 9)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		go func() { _ = l.Wait(ctx, "key", 5) }()
		synctest.Wait()
		mustWait(t, l, 1)
		if time.Since(start) != time.Second {
			t.Errorf("waited %v behind a caller who left after 1s", time.Since(start))
		}
	})
}

func TestWaitersSeeTheStoreReturn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := newFaulty(t, 100, func(window.Request) error { return errBroken }, func(o *window.Options) {
			o.FallbackLimit, o.MaxWait = 1, 2*time.Hour
		})
		start := time.Now()
		time.AfterFunc(5*time.Second, func() { f.fault.Store(nil) })
		mustWait(t, l, 1)
		mustWait(t, l, 1)
		if took := time.Since(start); took < 5*time.Second || took > 7*time.Second {
			t.Errorf("waited %v, though the store had room and was back after 5s", took)
		}
	})
}

// The fallback has no room for an hour, and the store has plenty.
func TestFallbacksWaitIsOnlyAGuess(t *testing.T) {
	const forever = 1000 * time.Hour
	type ending struct{ refused, atDeadline bool }
	for _, tt := range []struct {
		reason                   string
		outage, maxWait, timeout time.Duration
		low, high                time.Duration
		want                     ending
	}{
		{"the store is back before the deadline", 2 * time.Second, forever, 35 * time.Second, 2 * time.Second, 3200 * time.Millisecond, ending{}},
		{"or within MaxWait", 2 * time.Second, time.Minute, forever, 2 * time.Second, 3200 * time.Millisecond, ending{}},
		{"a short deadline outlasts a blip", time.Millisecond, forever, 500 * time.Millisecond, 0, 150 * time.Millisecond, ending{}},
		{"the deadline ends the wait", forever, forever, 5 * time.Second, 4900 * time.Millisecond, 5 * time.Second, ending{refused: true, atDeadline: true}},
		{"and so does MaxWait", forever, 5 * time.Second, forever, 4900 * time.Millisecond, 5 * time.Second, ending{refused: true}},
		{"also if it is zero", forever, 0, forever, 0, 0, ending{refused: true}},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			_, l := newFaulty(t, 100, func(window.Request) error {
				if time.Since(start) < tt.outage {
					return errBroken
				}
				return nil
			}, func(o *window.Options) { o.FallbackLimit, o.MaxWait = 1, tt.maxWait })
			mustWait(t, l, 1)

			ctx, cancel := context.WithTimeout(t.Context(), tt.timeout)
			defer cancel()
			err := l.Wait(ctx, "key", 1)
			if took := time.Since(start); took < tt.low || took > tt.high {
				t.Errorf("%s: Wait returned after %v", tt.reason, took)
			}
			var refusal budget.ExhaustedError
			if errors.As(err, &refusal) && refusal.RetryAfter < time.Hour {
				t.Errorf("%s: the error does not have the fallback's wait: %v", tt.reason, err)
			}
			if got := (ending{errors.As(err, &refusal), errors.Is(err, context.DeadlineExceeded)}); got != tt.want {
				t.Errorf("%s: got %v, want %+v", tt.reason, err, tt.want)
			}
		})
	}
}

func TestWaitersWhoLeaveDoNotHideTheStoresReturn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := newFaulty(t, 100, func(window.Request) error { return errBroken }, func(o *window.Options) { o.FallbackLimit = 1 })
		start := time.Now()
		time.AfterFunc(2*time.Second, func() { f.fault.Store(nil) })
		mustWait(t, l, 1)
		for i := range 40 { // each is first for half a second
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(time.Duration(i+1)*500*time.Millisecond, cancel)
			go func() { _ = l.Wait(ctx, "key", 1) }()
			synctest.Wait()
		}
		mustWait(t, l, 1)
		if took := time.Since(start); took > 4*time.Second {
			t.Errorf("waited %v, though the store was back after 2s", took)
		}
	})
}

// The first waiter asks for those behind it too.
func TestWaiterWhoAsksForOthersKeepsItsDeadline(t *testing.T) {
	for reason, fault := range map[string]error{"a slow store": nil, "a store that fails": errBroken} {
		synctest.Test(t, func(t *testing.T) {
			store, start := window.NewMemoryStore(), time.Now()
			l := newLimiter(t, storeFunc(func(req window.Request) (window.Decision, error) {
				if req.Cost == 3 {
					time.Sleep(200 * time.Millisecond)
					if fault != nil {
						return window.Decision{}, fault
					}
				}
				return store.Take(t.Context(), req)
			}), 10, time.Second, quiet, func(o *window.Options) { o.MaxJitter = 0 })
			mustWait(t, l, 10)
			var wg sync.WaitGroup
			for i, timeout := range []time.Duration{time.Hour, 1100 * time.Millisecond, time.Hour, time.Hour} {
				wg.Go(func() {
					ctx, cancel := context.WithTimeout(t.Context(), timeout)
					defer cancel()
					err := l.Wait(ctx, "key", 1)
					if took := time.Since(start); took > timeout || errors.Is(err, context.DeadlineExceeded) != (i == 1) {
						t.Errorf("%s: waiter %d got %v after %v", reason, i, err, took)
					}
				})
				synctest.Wait()
			}
			wg.Wait()
			if got := room(t, l, "key"); fault == nil && got != 6 {
				t.Errorf("%s: room for %d is left, want 6", reason, got)
			}
		})
	}
}

func TestRefusedWaiterWhoLeftWhileAskingHoldsNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := window.NewMemoryStore()
		ctx, cancel := context.WithCancel(t.Context())
		l := newLimiter(t, storeFunc(func(req window.Request) (window.Decision, error) {
			if req.Cost == 2 {
				cancel()
				time.Sleep(200 * time.Millisecond)
				return window.Decision{Remaining: 1, RetryAfter: time.Second}, nil
			}
			return store.Take(t.Context(), req)
		}), 10, time.Second)
		mustWait(t, l, 10)
		for _, ctx := range []context.Context{t.Context(), ctx} {
			go func() { _ = l.Wait(ctx, "key", 1) }()
			synctest.Wait()
		}
		mustWait(t, l, 1)
	})
}
