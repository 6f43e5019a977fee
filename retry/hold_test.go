package retry_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

const ms = time.Millisecond

// once makes a call of one attempt, which ends with err.
func once(r *retry.Standard, err error) {
	call := r.With(func(o *retry.StandardOptions) { o.NoRetryIncrement = 0 }).Begin(context.Background())
	_ = call.Final(err)
}

// takeDown shows r that its dependency is down.
func takeDown(r *retry.Standard) {
	for range 16 {
		once(r, errBusy)
	}
	time.Sleep(50 * ms)
}

// A crowd is calls whose first attempts fail, 1 µs apart, and are held after a backoff of 1 ms.
type crowd struct {
	*retry.Standard
	quota *ratelimit.TokenRateLimit
	start time.Time
	wg    sync.WaitGroup

	mu      sync.Mutex
	retried []int           // the calls, in the order of their retries
	at      []time.Duration // when those were sent
}

const crowdTokens = 1 << 20

func newCrowd(optFns ...func(*retry.StandardOptions)) *crowd {
	c := &crowd{quota: ratelimit.NewTokenRateLimit(crowdTokens)}
	c.Standard = retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.Backoff, o.MaxAttempts = c.quota, every(ms), 2
		for _, fn := range optFns {
			fn(o)
		}
	})
	takeDown(c.Standard)
	c.start = time.Now()
	return c
}

// add starts n calls, whose retries take latency and end with result.
func (c *crowd) add(ctx context.Context, n int, latency time.Duration, result error) {
	for i := range n {
		c.wg.Go(func() {
			call := c.Begin(ctx)
			for again, _ := call.Next(errBusy); again; again, _ = call.Next(result) {
				c.mu.Lock()
				c.retried, c.at = append(c.retried, i), append(c.at, time.Since(c.start).Round(100*ms))
				c.mu.Unlock()
				time.Sleep(latency)
			}
		})
		time.Sleep(time.Microsecond)
	}
	time.Sleep(2 * ms)
}

func (c *crowd) sent() int {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.retried)
}

func TestEachFirstSuccessLetsOneRetryGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd()
		c.add(t.Context(), 20, time.Second, nil)
		if c.sent() != 0 || c.quota.Remaining() != crowdTokens {
			t.Fatalf("%d retries were sent, and held ones keep %d tokens", c.sent(), crowdTokens-c.quota.Remaining())
		}
		for want := 1; want <= 20; want++ {
			once(c.Standard, nil)
			if c.sent() != want || c.quota.Remaining() != uint(crowdTokens-14*want) {
				t.Fatalf("%d successes let %d go, for %d tokens", want, c.sent(), crowdTokens-c.quota.Remaining())
			}
		}
		c.wg.Wait()
		if !slices.IsSorted(c.retried) {
			t.Errorf("the order was %v", c.retried)
		}
	})
}

func TestHeldRetriesNeedNoTokensDuringTheirBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd(func(o *retry.StandardOptions) { o.Backoff = every(time.Second) })
		c.add(t.Context(), 10, 0, nil)
		if c.quota.Remaining() != crowdTokens {
			t.Errorf("they keep %d tokens", crowdTokens-c.quota.Remaining())
		}
		c.wg.Wait()
	})
}

func TestProbesDoubleUntilAFailure(t *testing.T) {
	for _, tt := range []struct {
		reason  string
		latency time.Duration
		result  error
		want    []time.Duration
	}{
		{"no answer yet", time.Minute, nil, []time.Duration{200 * ms, 400 * ms, 400 * ms, 600 * ms, 600 * ms, 600 * ms, 600 * ms}},
		{"each fails", ms, errBusy, []time.Duration{200 * ms, 400 * ms, 600 * ms, 800 * ms, 1000 * ms, 1200 * ms, 1400 * ms}},
		{"each success lets two go", ms, nil, slices.Repeat([]time.Duration{200 * ms}, 7)},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newCrowd()
			c.add(t.Context(), 7, tt.latency, tt.result)
			c.wg.Wait()
			if !slices.Equal(c.at, tt.want) {
				t.Errorf("%s: retries went at %v", tt.reason, c.at)
			}
		})
	}
}

func TestARefusedRetryKeepsItsPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd()
		c.add(t.Context(), 3, time.Second, nil)
		release, _ := c.quota.GetToken(t.Context(), crowdTokens)
		once(c.Standard, nil)
		if c.sent() != 0 {
			t.Fatal("a retry was sent without tokens")
		}
		_ = release()
		c.wg.Wait()
		if c.retried[0] != 0 || len(c.retried) != 3 {
			t.Errorf("the retries were %v", c.retried)
		}
	})
}

func TestALoneCallerMakesAllItsAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) {
			o.RateLimiter, o.Backoff, o.MaxAttempts = ratelimit.None, every(ms), 50
		})
		for range 3 {
			wantStop(t, r.do(t.Context(), errBusy), retry.AttemptsSpent)
			r.want(t, 50, 400)
		}
	})
}

func TestCallsThatHaveUsedUpTheirHoldFindTheRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			o.RateLimiter, o.Backoff, o.MaxAttempts = ratelimit.None, every(100*ms), 1000
		})
		var wg sync.WaitGroup
		start := time.Now()
		for range 20 {
			wg.Go(func() {
				_, err := retry.Do(t.Context(), r, func(context.Context) (int, error) {
					if time.Since(start) < 10*time.Second {
						return 0, errBusy
					}
					return 0, nil
				})
				if err != nil || time.Since(start) > 11*time.Second {
					t.Errorf("%v after %v", err, time.Since(start))
				}
			})
		}
		wg.Wait()
	})
}

func TestATurnIsNotLostToACancellation(t *testing.T) {
	for range 200 { // which of the two comes first is up to the scheduler
		synctest.Test(t, func(t *testing.T) {
			c := newCrowd()
			ctx, cancel := context.WithCancel(t.Context())
			c.add(ctx, 1, time.Second, nil)
			c.add(t.Context(), 2, time.Second, nil)
			go cancel()
			once(c.Standard, nil)
			if c.sent() != 1 {
				t.Errorf("one turn sent %d retries", c.sent())
			}
			c.wg.Wait()
			if c.quota.Remaining() != crowdTokens {
				t.Errorf("%d tokens are lost", crowdTokens-c.quota.Remaining())
			}
		})
	}
}

// A ledger is a quota that never refuses, and counts what is outstanding.
type ledger struct{ out atomic.Int64 }

// paidKey is the context key of an *int64, where a ledger notes what the call paid last.
type paidKey struct{}

func (l *ledger) AddTokens(uint) error { return nil }
func (l *ledger) GetToken(ctx context.Context, cost uint) (func() error, error) {
	*ctx.Value(paidKey{}).(*int64) = int64(cost)
	l.out.Add(int64(cost))
	return func() error { l.out.Add(-int64(cost)); return nil }, nil
}

func TestTokensBalanceWhenHoldsEndInEveryWay(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			var (
				quota          ledger
				lost, held     atomic.Int64
				wg             sync.WaitGroup
				rng, start     = rand.New(rand.NewPCG(seed, 0)), time.Now()
				length         = time.Duration(rng.IntN(4000)) * ms
				canceledOnTime = errors.New("canceled on time")
			)
			r := retry.NewStandard(func(o *retry.StandardOptions) {
				o.RateLimiter, o.Backoff = &quota, every(10*ms) // whole milliseconds, so that much happens at once
				o.Observe = func(_ context.Context, e retry.Event) {
					if e.Held > 0 {
						held.Add(1)
					}
				}
			})
			for range 1000 {
				ctx, cancel := context.WithCancelCause(t.Context())
				cancelAt := time.Now().Add(time.Duration(1+rng.IntN(3000)) * ms)
				impatience := time.AfterFunc(time.Until(cancelAt), func() { cancel(canceledOnTime) })
				wg.Go(func() {
					defer impatience.Stop()
					var paid int64
					_, err := retry.Do(context.WithValue(ctx, paidKey{}, &paid), r, func(context.Context) (int, error) {
						if time.Since(start) < 300*ms+length {
							lost.Add(paid)
							return 0, errBusy
						}
						return 0, nil
					})
					if errors.Is(err, canceledOnTime) && !time.Now().Equal(cancelAt) {
						t.Errorf("a canceled call ended %v late", time.Since(cancelAt))
					}
				})
				time.Sleep(time.Duration(rng.IntN(8)) * ms)
			}
			wg.Wait()
			if quota.out.Load() != lost.Load() || held.Load() == 0 {
				t.Errorf("seed %d: %d tokens are out, want %d; %d retries were held", seed, quota.out.Load(), lost.Load(), held.Load())
			}
		})
	}
}
