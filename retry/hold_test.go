package retry_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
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

// newCrowd returns an empty crowd at a dependency that is down.
func newCrowd(optFns ...func(*retry.StandardOptions)) *crowd {
	c := newHealthyCrowd(optFns...)
	takeDown(c.Standard)
	return c
}

func newHealthyCrowd(optFns ...func(*retry.StandardOptions)) *crowd {
	c := &crowd{quota: ratelimit.NewTokenRateLimit(crowdTokens)}
	c.Standard = retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.Backoff, o.MaxAttempts = c.quota, every(ms), 2
		for _, fn := range optFns {
			fn(o)
		}
	})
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

// A poller of an empty queue sees nothing but errors such as redis.Nil.
func TestUnknownAnswersShowThatTheDependencyIsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.Backoff = every(ms) })
		errEmpty := errors.New("nil")
		for range 100 {
			_ = r.do(t.Context(), errBusy, errEmpty)
			if held := r.events[len(r.events)-1].Held; held != 0 {
				t.Fatalf("a retry was held for %v", held)
			}
			time.Sleep(10 * ms)
		}
		r.want(t, 2, 400)
	})
}

// keepFailing has a new call fail every millisecond, until the test ends.
func keepFailing(t *testing.T, r *retry.Standard) {
	quiet := r.With(func(o *retry.StandardOptions) { o.Observe = nil })
	takeDown(quiet)
	go func() {
		for pause.For(t.Context(), ms) == nil {
			once(quiet, errBusy)
		}
	}()
}

func TestLimitsOfAHold(t *testing.T) {
	usual := []time.Duration{200 * ms, 200 * ms, 1600 * ms} // two probes, and the last attempt
	never := []time.Duration{0, 0, 0}
	for _, tt := range []struct {
		reason   string
		option   func(*retry.StandardOptions)
		deadline time.Duration
		want     []time.Duration // for each retry
	}{
		{"MaxHold is for the whole call", func(o *retry.StandardOptions) { o.MaxHold = 300 * ms }, time.Hour, []time.Duration{200 * ms, 100 * ms, 0}},
		{"MaxBackoff does not shorten it", func(o *retry.StandardOptions) { o.MaxBackoff = 2 * ms }, time.Hour, usual},
		{"nor does BaseDelay, beside a Backoff", func(o *retry.StandardOptions) { o.BaseDelay = 0 }, time.Hour, usual},
		{"probes come sooner for a call in a hurry", func(*retry.StandardOptions) {}, 401 * ms, []time.Duration{10 * ms}},
		{"nor does it overrule a MaxHold of the user's own", func(o *retry.StandardOptions) { o.BaseDelay, o.Backoff, o.MaxHold = ms, nil, time.Second },
			time.Hour, []time.Duration{200 * ms, 200 * ms, 600 * ms}},
		{"a test's MaxBackoff does", func(o *retry.StandardOptions) { o.MaxBackoff, o.MaxHold = ms, time.Second }, time.Hour, never},
		{"a test's MaxBackoff", func(o *retry.StandardOptions) { o.MaxBackoff = ms }, time.Hour, never},
		{"a test's BaseDelay", func(o *retry.StandardOptions) { o.BaseDelay, o.Backoff = ms, nil }, time.Hour, never},
		{"a test's Backoff", func(o *retry.StandardOptions) { o.Backoff = every(0) }, time.Hour, never},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.Backoff, o.MaxAttempts = every(ms), 4 }, tt.option)
			takeDown(r.Standard)
			r.events = nil
			ctx, cancel := context.WithTimeout(t.Context(), tt.deadline)
			defer cancel()
			wantStop(t, r.do(ctx, errBusy), retry.AttemptsSpent)
			for i, want := range tt.want {
				if got := r.events[i+1].Held; got != want {
					t.Errorf("%s: retry %d was held for %v, want %v", tt.reason, i+1, got, want)
				}
			}
		})
	}
}

func TestARefusalPausesOnlyInAnOutage(t *testing.T) {
	for _, tt := range []struct {
		reason                  string
		downFor, maxHold, limit time.Duration
		want                    time.Duration
	}{
		{"the dependency is up", 0, 2 * time.Second, time.Hour, 0},
		{"the backoff", 3 * time.Second, 2 * time.Second, time.Hour, time.Second},
		{"at most MaxHold", 3 * time.Second, 300 * ms, time.Hour, 300 * ms},
		{"holding is off", 3 * time.Second, 0, time.Hour, 0},
		{"at most half of the time left", 3 * time.Second, 2 * time.Second, 1800 * ms, 900 * ms},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.RetryCost, o.MaxHold = 501, tt.maxHold })
			if tt.downFor > 0 {
				keepFailing(t, r.Standard)
				time.Sleep(tt.downFor)
			}
			ctx, cancel := context.WithTimeout(t.Context(), tt.limit)
			defer cancel()
			start := time.Now()
			wantStop(t, r.do(ctx, errBusy), retry.QuotaExceeded)
			if took := time.Since(start); took != tt.want {
				t.Errorf("%s: took %v, want %v", tt.reason, took, tt.want)
			}
		})
	}
}

func TestInAnOutageAHintedRetryPaysAfterItsWait(t *testing.T) {
	for _, tt := range []struct {
		reason      string
		failure     error
		downFor     time.Duration
		provedWrong bool // another retry has waited as it was asked to, and failed
		late        bool
	}{
		{"the server may keep its word", retry.After(errBusy, 5*time.Second), 5 * time.Second, true, true},
		{"the outage has outlasted it", retry.After(errBusy, 5*time.Second), 8 * time.Second, true, false},
		{"but no retry has tried it, so it may be counting down", retry.After(errBusy, 5*time.Second), 8 * time.Second, false, true},
		{"a throttle promises only that call its turn", retry.After(errThrottle, 5*time.Second), 8 * time.Second, true, true},
		{"there is no hint", errThrottle, 3 * time.Second, false, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig()
			keepFailing(t, r.Standard)
			if tt.provedWrong {
				other := r.With(func(o *retry.StandardOptions) { o.MaxAttempts, o.RetryCost = 2, 0 })
				_ = retry.Run(t.Context(), other, func(context.Context) error { return retry.After(errBusy, ms) })
			}
			time.Sleep(tt.downFor)
			call := r.Begin(t.Context())
			_, _ = call.Decide(tt.failure, retry.ReplaySafe)
			before := r.quota.Remaining()
			if late := before == 400; late != tt.late {
				t.Errorf("%s: %d tokens before the wait", tt.reason, before)
			}
			if err := call.Wait(); err != nil || r.quota.Remaining() == 400 {
				t.Errorf("%s: %v, with %d tokens after the wait", tt.reason, err, r.quota.Remaining())
			}
		})
	}
}

// expire has 100 calls held until their holds run out, and returns their errors.
func expire(t *testing.T, quota retry.RateLimiter) (errs []error) {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.Backoff, o.MaxAttempts, o.MaxHold = quota, every(ms), 2, 100*ms
	})
	keepFailing(t, r)
	errs = make([]error, 100)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { errs[i] = retry.Run(t.Context(), r, func(context.Context) error { return errBusy }) })
		time.Sleep(time.Microsecond)
	}
	wg.Wait()
	return errs
}

func TestHoldsThatRunOutRaiseThePrice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errs := expire(t, ratelimit.NewTokenRateLimit(60))
		wantStop(t, errs[0], retry.AttemptsSpent)
		wantStop(t, errs[1], retry.QuotaExceeded, ratelimit.QuotaExceededError{Available: 4, Requested: 56})
		wantStop(t, errs[99], retry.QuotaExceeded, ratelimit.QuotaExceededError{Available: 4, Requested: 14})
		if why := "4 times the usual price"; !strings.Contains(errs[1].Error(), why) || strings.Contains(errs[99].Error(), "price") {
			t.Errorf("the errors are %q and %q", errs[1], errs[99])
		}
	})
}

func TestANewRetryPaysTheRaisedPriceToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd(func(o *retry.StandardOptions) { o.MaxHold = 100 * ms })
		time.Sleep(50 * ms)
		c.add(t.Context(), 64, 0, nil)
		time.Sleep(60 * ms) // it is an outage now, and the holds have 40 ms left
		call := c.Begin(t.Context())
		if _, _ = call.Decide(errBusy, retry.ReplaySafe); c.quota.Remaining() != crowdTokens-3*14 {
			t.Errorf("it paid %d", crowdTokens-c.quota.Remaining())
		}
		c.wg.Wait()
	})
}

func TestARetryQueuesAtThePlainPrice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Tokens, o.Trickle, o.MaxWait = 20, ms, time.Hour })
		for _, err := range expire(t, quota) {
			wantStop(t, err, retry.AttemptsSpent)
		}
	})
}

func TestARetryThatHasQueuedIsNotHeld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Trickle, o.MaxWait = 0, time.Minute })
		r := newRig(func(o *retry.StandardOptions) { o.RateLimiter, o.Backoff = quota, every(ms) })
		_, _ = quota.GetToken(t.Context(), 500)
		time.AfterFunc(500*ms, func() { keepFailing(t, r.Standard) })
		time.AfterFunc(time.Second, func() { _ = quota.AddTokens(14) })

		start := time.Now()
		if err := r.do(t.Context(), errBusy, nil); err != nil || time.Since(start) != time.Second+ms {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestAttemptsThatShowNothingDoNotHideARestart(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for name, leave := range map[string]func(*retry.Call){
		"abandoned": (*retry.Call).Abandon,
		"an inner loop's stop": func(c *retry.Call) {
			_ = c.Final(retry.Run(ended, retry.NewStandard(), nil))
		},
	} {
		r := retry.NewStandard()
		once(r, errBusy)
		for range 100 {
			call := r.Begin(t.Context())
			leave(&call)
		}
		if takeDown(r); !r.Status().Down {
			t.Errorf("%s: the dependency is not down", name)
		}
	}
}

func TestStatusOfARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd()
		c.add(t.Context(), 5, 0, nil)
		if got, want := c.Status(), (retry.Status{Down: true, Held: 5, Balance: crowdTokens, HasBalance: true}); got != want {
			t.Errorf("while it is down: %+v", got)
		}
		c.wg.Wait()
		if got, want := c.Status(), (retry.Status{Balance: crowdTokens, HasBalance: true}); got != want {
			t.Errorf("afterwards: %+v", got)
		}
	})
}
