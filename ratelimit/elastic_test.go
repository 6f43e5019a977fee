package ratelimit_test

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

	"github.com/retryquota/retryquota/ratelimit"
)

func elastic(o ratelimit.ElasticOptions) *ratelimit.Elastic {
	return ratelimit.NewElastic(func(opts *ratelimit.ElasticOptions) { *opts = o })
}

func deposit(e *ratelimit.Elastic, n int) {
	for range n {
		_ = e.AddTokens(1)
	}
}

func TestElasticGrowsAndShrinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := ratelimit.NewElastic()
		wantLevel(t, e, 500, 500)
		deposit(e, 1000)
		wantLevel(t, e, 1500, 1500)
		time.Sleep(5 * time.Second)
		deposit(e, 200)
		wantLevel(t, e, 1700, 1700)
		time.Sleep(5*time.Second - 1)
		wantLevel(t, e, 1700, 1700)
		time.Sleep(time.Nanosecond)
		wantLevel(t, e, 700, 700)

		deposit(e, 100_003) // leaves some undated
		time.Sleep(time.Hour)
		wantLevel(t, e, 500, 500)
	})
}

func TestElasticDatesFewDepositsEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := ratelimit.NewElastic()
		deposit(e, 50_000)
		time.Sleep(time.Hour)
		deposit(e, 1000)
		if got := e.Capacity(); got < 1500-50 || got > 1500 {
			t.Errorf("capacity %d, want 1500 less at most a thousandth of the busy second", got)
		}
	})
}

func TestElasticDatesAQuietClientExactly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := ratelimit.NewElastic()
		for range 30 {
			time.Sleep(3 * time.Second)
			deposit(e, 1)
		}
		wantLevel(t, e, 504, 504)
	})
}

func TestElasticRefundsAndTrickleLeaveTheCapacity(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := ratelimit.NewElastic()
		time.Sleep(1700 * time.Millisecond) // a full quota saves up no part of a token
		release := take(t, e, 100)
		for range 2999 { // nor does polling lose one
			time.Sleep(time.Millisecond)
			e.Remaining()
		}
		wantLevel(t, e, 402, 500)
		time.Sleep(time.Millisecond)
		wantLevel(t, e, 403, 500)
		_ = release()
		wantLevel(t, e, 500, 500)
	})
}

func TestElasticZeroMeansZero(t *testing.T) {
	for _, off := range []time.Duration{0, -time.Second, math.MinInt64} {
		synctest.Test(t, func(t *testing.T) {
			e := elastic(ratelimit.ElasticOptions{Tokens: 10, Window: off, Trickle: off, MaxWait: off})
			take(t, e, 10)
			time.Sleep(time.Hour)
			if _, err := e.GetToken(t.Context(), 1); err == nil {
				t.Fatal("tokens came from nowhere")
			}
			deposit(e, 4)
			wantLevel(t, e, 4, 10)
			deposit(e, 5000)
			wantLevel(t, e, 10, 10)
		})
	}
	wantLevel(t, elastic(ratelimit.ElasticOptions{}), 0, 0)
}

func TestElasticSaturates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := ratelimit.NewElastic()
		_ = e.AddTokens(math.MaxUint)
		time.Sleep(5 * time.Second)
		_ = e.AddTokens(math.MaxUint)
		deposit(e, 10)
		wantLevel(t, e, math.MaxUint, math.MaxUint)
		time.Sleep(10 * time.Second)
		wantLevel(t, e, 500, 500)

		e = elastic(ratelimit.ElasticOptions{Tokens: 5, Window: math.MaxInt64, Trickle: math.MaxInt64, MaxWait: math.MaxInt64})
		deposit(e, 5)
		take(t, e, 10)
		ctx, cancel := context.WithTimeout(t.Context(), 24*time.Hour)
		defer cancel()
		if _, err := e.GetToken(ctx, 10); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
		wantLevel(t, e, 0, 10)
	})
}

func TestElasticLosesNoConcurrentDeposit(t *testing.T) {
	e := elastic(ratelimit.ElasticOptions{Tokens: 500, Window: time.Hour})
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for range 500 {
				deposit(e, 10)
				_ = take(t, e, 14)()
			}
		})
	}
	wg.Wait()
	wantLevel(t, e, 40_500, 40_500)
}

func TestElasticResize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := ratelimit.NewElastic()
		deposit(e, 20)
		if got := e.Resize(100); got != 120 {
			t.Errorf("Resize(100) = %d, want 120", got)
		}
		e.Resize(1000)
		wantLevel(t, e, 120, 1020)
	})
}

// drained returns an empty quota of 100 tokens.
func drained(t *testing.T, trickle, maxWait time.Duration) *ratelimit.Elastic {
	e := elastic(ratelimit.ElasticOptions{Tokens: 100, Window: 10 * time.Second, Trickle: trickle, MaxWait: maxWait})
	take(t, e, 100)
	return e
}

// queue starts a waiter, and returns where its error will be.
func queue(ctx context.Context, e *ratelimit.Elastic, cost uint) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := e.GetToken(ctx, cost)
		result <- err
	}()
	synctest.Wait()
	return result
}

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, start := drained(t, time.Second, time.Hour), time.Now()
		var (
			waiters []<-chan error
			served  []time.Duration
		)
		for _, cost := range []uint{14, 1, 5, 1} {
			waiters = append(waiters, queue(t.Context(), e, cost))
		}
		for _, w := range waiters {
			if err := <-w; err != nil {
				t.Fatal(err)
			}
			served = append(served, time.Since(start)/time.Second)
		}
		if want := []time.Duration{14, 15, 20, 21}; !slices.Equal(served, want) {
			t.Errorf("served at seconds %d, want %d", served, want)
		}
	})
}

func TestWaitersAreWokenAtOnce(t *testing.T) {
	for name, free := range map[string]func(e *ratelimit.Elastic, release func() error){
		"by deposits":      func(e *ratelimit.Elastic, _ func() error) { deposit(e, 14) },
		"by a refund":      func(_ *ratelimit.Elastic, release func() error) { _ = release() },
		"by switching off": func(e *ratelimit.Elastic, _ func() error) { e.SetEnabled(false) },
	} {
		synctest.Test(t, func(t *testing.T) {
			e := drained(t, 0, time.Hour)
			deposit(e, 50_000) // so that deposits are being batched
			release, start := take(t, e, 50_000), time.Now()
			w := queue(t.Context(), e, 14)
			free(e, release)
			if err := <-w; err != nil || time.Since(start) != 0 {
				t.Errorf("%s: %v after %v", name, err, time.Since(start))
			}
		})
	}
}

func TestWaiterThatLeavesBlocksNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, start := drained(t, time.Second, 30*time.Second), time.Now()
		greedy := queue(t.Context(), e, 90)
		time.Sleep(time.Second)
		modest := queue(t.Context(), e, 5)
		if _, err := e.GetToken(t.Context(), 101); err == nil || time.Since(start) != time.Second {
			t.Errorf("a cost above the capacity: %v after %v", err, time.Since(start))
		}
		if err := <-greedy; !errors.Is(err, ratelimit.QuotaExceededError{Available: 30, Requested: 90}) {
			t.Errorf("after MaxWait: %v", err)
		}
		if err := <-modest; err != nil || time.Since(start) != 30*time.Second {
			t.Errorf("the next waiter: %v after %v", err, time.Since(start))
		}
		wantLevel(t, e, 25, 100)
	})
}

func TestWaiterIsRefusedWhenTheCapacitySinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, start := drained(t, 0, math.MaxInt64), time.Now()
		deposit(e, 50)
		err := <-queue(t.Context(), e, 120)
		if !errors.As(err, new(ratelimit.QuotaExceededError)) || time.Since(start) != 10*time.Second {
			t.Errorf("%v after %v, want a refusal when the deposits expire", err, time.Since(start))
		}
	})
}

func TestWaiterCanceledAsItIsServed(t *testing.T) {
	for range 500 {
		synctest.Test(t, func(t *testing.T) {
			e := drained(t, 0, time.Hour)
			ctx, cancel := context.WithCancel(t.Context())
			first, second := queue(ctx, e, 14), queue(t.Context(), e, 14)
			go cancel()
			_ = e.AddTokens(14)
			if <-first == nil {
				_ = e.AddTokens(14)
			}
			if err := <-second; err != nil || e.Remaining() != 0 {
				t.Fatalf("the second waiter: %v, with %d tokens left", err, e.Remaining())
			}
		})
	}
}

// synctest fails the test if a goroutine is left. BenchmarkWaiters shows the cost.
func TestManyWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, start := drained(t, time.Millisecond, math.MaxInt64), time.Now()
		var (
			wg     sync.WaitGroup
			served atomic.Int64
		)
		for range 10_000 {
			wg.Go(func() {
				if _, err := e.GetToken(t.Context(), 5); err == nil {
					served.Add(1)
				}
			})
		}
		wg.Wait()
		if served.Load() != 10_000 || time.Since(start) != 50*time.Second {
			t.Errorf("%d served in %v", served.Load(), time.Since(start))
		}
	})
}

func TestSwitchedOffQuotaMintsNothing(t *testing.T) {
	e := drained(t, 0, 0)
	e.SetEnabled(false)
	release := take(t, e, 1000)
	e.SetEnabled(true)
	_ = release()
	if _, err := e.GetToken(t.Context(), 1); err == nil {
		t.Error("a retry that paid nothing was refunded")
	}
}
