package retry_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
)

func adaptive(o *retry.StandardOptions) { o.Adaptive = true }

// A limit accepts one request in each interval, with bursts of 10.
type limit struct {
	interval time.Duration

	mu       sync.Mutex
	busyTill time.Time
	requests int
}

func (l *limit) request() error {
	defer time.Sleep(10 * ms)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.requests++
	backlog := max(time.Until(l.busyTill), 0)
	if backlog >= 10*l.interval {
		return errThrottle
	}
	l.busyTill = time.Now().Add(backlog + l.interval)
	return nil
}

func TestEveryLoopIsPaced(t *testing.T) {
	for name, call := range map[string]func(context.Context, *retry.Standard, *limit) error{
		"Do": func(ctx context.Context, r *retry.Standard, l *limit) error {
			_, err := retry.Do(ctx, r, func(context.Context) (int, error) { return 0, l.request() })
			return err
		},
		"Next, without Wait or Context": func(ctx context.Context, r *retry.Standard, l *limit) error {
			for call := r.Begin(ctx); ; {
				if again, err := call.Next(l.request()); !again {
					return err
				}
			}
		},
		"With, which cannot turn it off": func(ctx context.Context, r *retry.Standard, l *limit) error {
			r = r.With(func(o *retry.StandardOptions) { o.Adaptive = false })
			_, err := retry.Do(ctx, r, func(context.Context) (int, error) { return 0, l.request() })
			return err
		},
		"the SDK's methods, without Attach": func(ctx context.Context, r *retry.Standard, l *limit) error {
			for {
				release, err := r.GetAttemptToken(ctx)
				if err != nil {
					return err
				}
				err = l.request()
				_ = release(err)
				if err == nil {
					return nil
				}
			}
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			r, l, start := retry.NewStandard(adaptive), &limit{interval: 20 * ms}, time.Now()
			var wg sync.WaitGroup
			for range 20 {
				wg.Go(func() {
					for range 50 {
						if err := call(t.Context(), r, l); err != nil {
							t.Errorf("%s: %v", name, err)
						}
					}
				})
			}
			wg.Wait()
			if took := time.Since(start); l.requests > 1200 || took > 24*time.Second {
				t.Errorf("%s: 1,000 calls at 50/s took %d requests and %v", name, l.requests, took)
			}
		})
	}
}

func TestLoopWithoutATurnGetsAnEndedContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(adaptive)
		once(r, errThrottle)
		ctx, cancel := context.WithTimeout(t.Context(), 15*ms) // the turn comes after 10 ms
		defer cancel()
		call := r.Begin(ctx)
		again, err := call.Next(call.Context().Err())
		var stop *retry.Error
		if again || !errors.As(err, &stop) {
			t.Fatalf("got %v, %v", again, err)
		}
		if stop.Reason != retry.Deadline || stop.Attempts != 0 {
			t.Errorf("stopped for %v after %d attempts, want a deadline and none", stop.Reason, stop.Attempts)
		}
		if ctx.Err() != nil {
			t.Error("the call waited until its deadline")
		}
	})
}

func TestFreeThrottlesBackOffFurtherFromBaseDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(adaptive, func(o *retry.StandardOptions) { o.Backoff = nil })
		_ = r.do(t.Context(), errThrottle)
		var longest time.Duration
		for i, e := range r.events {
			if e.Cost == 0 && e.Delay >= 50*ms<<i {
				t.Errorf("event %d has too long a backoff: %+v", i, e)
			}
			if e.Rate <= 0 || !e.HasRate {
				t.Errorf("event %d has no rate: %+v", i, e)
			}
			longest = max(longest, e.Delay)
		}
		if r.calls > 40 || longest < 2*time.Second {
			t.Errorf("%d attempts, and the longest backoff was %v", r.calls, longest)
		}
	})
}

func TestFreeThrottlesAreNotHeldAndMakeNothingDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(adaptive)
		for range 20 {
			once(r.Standard, errThrottle)
		}
		_ = r.do(t.Context(), errBusy, nil)
		takeDown(r.Standard)
		_ = r.do(t.Context(), errThrottle, nil)
		for _, e := range r.events {
			if e.Held > 0 {
				t.Errorf("held: %+v", e)
			}
		}
	})
}

func TestHintAboveMaxHintPausesNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(adaptive), time.Now()
		for range 20 {
			_ = r.do(t.Context(), retry.After(errThrottle, time.Hour))
		}
		if took := time.Since(start); took > 0 {
			t.Errorf("20 calls took %v", took)
		}
	})
}

func TestCallsDoNotPileUpAtADependencyThatThrottlesForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := retry.NewStandard(adaptive), time.Now()
		once(r, errThrottle)
		var down atomic.Int64
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() {
				_, err := retry.Do(t.Context(), r, func(context.Context) (int, error) { return 0, errThrottle })
				var stop *retry.Error
				isDown := errors.As(err, &stop) && stop.Reason == retry.Down
				if isDown && strings.Contains(err.Error(), "twice MaxHint") {
					down.Add(1)
				}
			})
		}
		time.Sleep(2 * time.Minute)
		early := down.Load()
		time.Sleep(5 * time.Second)
		if early > 0 || down.Load() < 800 {
			t.Errorf("%d calls were down after 2 min, and %d after 5 s more", early, down.Load())
		}
		wg.Wait()
		if took := time.Since(start); took > 7*time.Minute {
			t.Errorf("the last call ended after %v", took)
		}
	})
}

func TestRefusedThrottleSuggestsAdaptive(t *testing.T) {
	for _, tt := range []struct {
		failure        error
		adaptive, want bool
	}{{errThrottle, false, true}, {errBusy, false, false}, {errThrottle, true, false}} {
		r := newRig(func(o *retry.StandardOptions) {
			o.RetryCost, o.ThrottlingRetryCost, o.MaxHint, o.Adaptive = 401, 401, 0, tt.adaptive
		})
		text := r.do(t.Context(), tt.failure).Error()
		if strings.Contains(text, "set Adaptive") != tt.want || !strings.Contains(text, "retry quota exceeded, 400 available, 401 requested") {
			t.Errorf("with Adaptive %v: %s", tt.adaptive, text)
		}
	}
}
