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

func TestWhenTheDependencyIsDown(t *testing.T) {
	for _, tt := range []struct {
		reason   string
		failures int // before the call's own
		wait     time.Duration
		recovers bool // 10 ms after the call's own
		held     time.Duration
	}{
		{"six failures, long enough ago", 5, 49 * ms, false, 200 * ms},
		{"the failures are forgotten", 100, 5 * time.Second, false, 0},
		{"too few failures", 4, time.Second, false, 0},
		{"too soon to tell, and then down", 100, 19 * ms, false, 230 * ms},
		{"too soon to tell, and then up", 100, 19 * ms, true, 30 * ms},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.Backoff = every(ms) })
			for range 100 {
				once(r.Standard, errBusy)
			}
			once(r.Standard, status(404)) // an answer, which ends that streak
			for range tt.failures {
				once(r.Standard, errBusy)
			}
			time.Sleep(tt.wait)
			if tt.recovers {
				quiet := r.With(func(o *retry.StandardOptions) { o.Observe = nil })
				time.AfterFunc(10*ms, func() { once(quiet, nil) })
			}
			_ = r.do(t.Context(), errBusy, nil)
			if held := r.events[len(r.events)-1].Held; held != tt.held {
				t.Errorf("%s: held for %v", tt.reason, held)
			}
		})
	}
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

func TestRetriesDoNotOutrunLiveTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd()
		c.add(t.Context(), 100, 10*ms, nil)
		for range 6 {
			once(c.Standard, nil)
		}
		time.Sleep(100 * ms)
		if c.sent() != 6 {
			t.Errorf("6 new calls let %d retries go", c.sent())
		}
		time.Sleep(200 * ms)
		if c.sent() != 100 {
			t.Errorf("only %d went when new calls had stopped", c.sent())
		}
		c.wg.Wait()
	})
}

func TestAFalseAlarmLetsAllGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd()
		once(c.Standard, nil)
		fewFail := func() int {
			before := c.sent()
			for range 6 {
				once(c.Standard, errBusy)
			}
			time.Sleep(50 * ms)
			c.add(t.Context(), 5, time.Minute, nil)
			return c.sent() - before
		}
		if n := fewFail(); n != 0 {
			t.Fatalf("%d retries were not held", n)
		}
		once(c.Standard, nil)
		if c.sent() != 5 {
			t.Errorf("the success let %d of 5 go", c.sent())
		}
		if n := fewFail(); n != 5 {
			t.Errorf("%d were held on the same evidence again", 5-n)
		}
		once(c.Standard, nil)
		time.Sleep(5 * time.Second)
		if n := fewFail(); n != 0 {
			t.Errorf("5 s later, %d retries were not held", n)
		}
		c.wg.Wait()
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

func TestLimitsOfAHold(t *testing.T) {
	for _, tt := range []struct {
		reason string
		option func(*retry.StandardOptions)
		want   []time.Duration // for each retry
	}{
		{"MaxHold is for the whole call", func(o *retry.StandardOptions) { o.MaxHold = 300 * ms }, []time.Duration{200 * ms, 100 * ms, 0}},
		{"MaxBackoff is for each retry", func(o *retry.StandardOptions) { o.MaxBackoff = 60 * ms }, []time.Duration{60 * ms, 60 * ms, 60 * ms}},
		{"probes scale with BaseDelay", func(o *retry.StandardOptions) { o.BaseDelay = 10 * ms }, []time.Duration{40 * ms, 40 * ms, 40 * ms}},
		{"MaxHold scales with a tiny BaseDelay", func(o *retry.StandardOptions) { o.BaseDelay = time.Microsecond }, []time.Duration{40 * time.Microsecond}},
		{"no BaseDelay", func(o *retry.StandardOptions) { o.BaseDelay = 0 }, []time.Duration{0, 0, 0}},
		{"no Backoff", func(o *retry.StandardOptions) { o.Backoff = every(0) }, []time.Duration{0, 0, 0}},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.Backoff, o.MaxAttempts = every(ms), 4 }, tt.option)
			takeDown(r.Standard)
			r.events = nil
			wantStop(t, r.do(t.Context(), errBusy), retry.AttemptsSpent)
			for i, want := range tt.want {
				if got := r.events[i+1].Held; got != want {
					t.Errorf("%s: retry %d was held for %v, want %v", tt.reason, i+1, got, want)
				}
			}
		})
	}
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

func (l *ledger) AddTokens(uint) error { return nil }
func (l *ledger) GetToken(_ context.Context, cost uint) (func() error, error) {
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
					if e.Unsent && e.Outcome != retry.Abandoned || !e.Unsent && e.Attempt > 1 && e.Err != nil {
						lost.Add(14)
					}
				}
			})
			for range 1000 {
				ctx, cancel := context.WithCancelCause(t.Context())
				cancelAt := time.Now().Add(time.Duration(1+rng.IntN(3000)) * ms)
				impatience := time.AfterFunc(time.Until(cancelAt), func() { cancel(canceledOnTime) })
				wg.Go(func() {
					defer impatience.Stop()
					_, err := retry.Do(ctx, r, func(context.Context) (int, error) {
						if time.Since(start) < 300*ms+length {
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

// synctest.Test itself fails if a goroutine is left.
func TestHeldCallsLeaveNothingBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd()
		ctx, cancel := context.WithCancel(t.Context())
		c.add(ctx, 5000, 0, nil)
		cancel()
		c.wg.Wait()
		if retry.GateIsArmed(c.Standard) || c.sent() != 0 {
			t.Errorf("a timer is left, or %d retries were sent", c.sent())
		}
	})
}

func TestARefusalPausesOnlyWhileDown(t *testing.T) {
	for _, tt := range []struct {
		reason   string
		down     bool
		maxHold  time.Duration
		deadline time.Duration
		want     time.Duration
	}{
		{"the dependency is up", false, time.Hour, time.Hour, 0},
		{"a first backoff, without the hint", true, time.Hour, time.Hour, time.Second},
		{"at most MaxHold", true, 300 * ms, time.Hour, 300 * ms},
		{"holding is off", true, 0, time.Hour, 0},
		{"at most half of the time left", true, time.Hour, 1800 * ms, 900 * ms},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.RetryCost, o.MaxHold = 501, tt.maxHold })
			if tt.down {
				takeDown(r.Standard)
			}
			ctx, cancel := context.WithTimeout(t.Context(), tt.deadline)
			defer cancel()
			start := time.Now()
			wantStop(t, r.do(ctx, retry.After(errBusy, 1500*ms)), retry.QuotaExceeded)
			if took := time.Since(start); took != tt.want {
				t.Errorf("%s: took %v, want %v", tt.reason, took, tt.want)
			}
		})
	}
}
