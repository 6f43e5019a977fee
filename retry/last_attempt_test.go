package retry_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

type options = retry.StandardOptions

func backoffOf(d time.Duration) func(*options) { return func(o *options) { o.Backoff = every(d) } }

// sendTimes makes a call that always fails with err, and returns when each attempt was sent.
func sendTimes(ctx context.Context, r *retry.Standard, err error) (at []time.Duration) {
	start := time.Now()
	_ = retry.Run(ctx, r, func(context.Context) error {
		at = append(at, time.Since(start).Truncate(10*ms))
		return err
	})
	return at
}

func wantTimes(t *testing.T, reason string, got []time.Duration, wantMillis ...time.Duration) {
	t.Helper()
	for i := range wantMillis {
		wantMillis[i] *= ms
	}
	if diff := cmp.Diff(wantMillis, got); diff != "" {
		t.Errorf("%s: attempts went at (-want +got):\n%s", reason, diff)
	}
}

func TestWhenALoneCallSendsItsLastAttempt(t *testing.T) {
	type millis = []time.Duration
	defaults := func(*options) {}
	for _, tt := range []struct {
		reason   string
		option   func(*options)
		err      error
		deadline time.Duration
		want     millis
	}{
		{"MaxHold after the first failure", defaults, errBusy, time.Hour, millis{0, 100, 2000}},
		{"after a throttle too", defaults, errThrottle, time.Hour, millis{0, 100, 2000}},
		{"only the last one waits", func(o *options) { o.MaxAttempts = 5 }, errBusy, time.Hour, millis{0, 100, 200, 300, 2000}},
		{"backoffs that have outlasted MaxHold", backoffOf(1500 * ms), errBusy, time.Hour, millis{0, 1500, 3000}},
		{"a backoff so long that the failure before it is forgotten", func(o *options) { o.Backoff, o.MaxHold = every(6*time.Second), time.Minute },
			errBusy, time.Hour, millis{0, 6000, 60_000}},
		{"two attempts are too few", func(o *options) { o.MaxAttempts = 2 }, errBusy, time.Hour, millis{0, 100}},
		{"holding is off", func(o *options) { o.MaxHold = 0 }, errBusy, time.Hour, millis{0, 100, 200}},
		{"the server's wait is obeyed as it is", defaults, retry.After(errBusy, ms), time.Hour, millis{0, 100, 200}},
		{"a conflict is no restart", defaults, retry.Mark(errBusy, retry.Conflict), time.Hour, millis{0, 100, 200}},
		{"half of the time to the deadline", defaults, errBusy, time.Second, millis{0, 100, 600}},
		{"at most AttemptTimeout", func(o *options) { o.AttemptTimeout = 500 * ms }, errBusy, time.Hour, millis{0, 100, 700}},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), tt.deadline)
			defer cancel()
			wantTimes(t, tt.reason, sendTimes(ctx, retry.NewStandard(backoffOf(100*ms), tt.option), tt.err), tt.want...)
		})
	}
}

func TestALastAttemptGoesAtTheFirstSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100 * ms))
		for range 2 { // such a hold has not run out, and so does not suspend the next
			time.AfterFunc(700*ms, func() { once(r, nil) })
			wantTimes(t, "a success", sendTimes(t.Context(), r, errBusy), 0, 100, 700)
		}
	})
}

func TestASuccessBetweenTheFailuresAllaysSuspicion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100 * ms))
		time.AfterFunc(50*ms, func() { once(r, nil) })
		wantTimes(t, "a success", sendTimes(t.Context(), r, errBusy), 0, 100, 200)
	})
}

// A restart cuts a download off. That attempt has made progress, so only one failure comes before the last.
func TestALastAttemptIsSavedAfterProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		back := time.Now().Add(1900 * ms)
		err := retry.Run(t.Context(), retry.NewStandard(), func(ctx context.Context) error {
			if retry.Attempt(ctx) == 1 {
				return retry.Progress(errBusy)
			}
			if time.Now().Before(back) {
				return errBusy
			}
			return nil
		})
		if err != nil {
			t.Error(err)
		}
	})
}

func TestNoSuspicionWhereCallsOftenFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100 * ms))
		for range 100 {
			once(r, errBusy)
			once(r, nil)
		}
		wantTimes(t, "half fail", sendTimes(t.Context(), r, errBusy), 0, 100, 200)
	})
}

func TestFailuresOfLongAgoDoNotAllaySuspicion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100 * ms))
		for range 100 {
			once(r, errBusy)
			once(r, nil)
		}
		time.Sleep(5 * time.Second)
		wantTimes(t, "later", sendTimes(t.Context(), r, errBusy), 0, 100, 2000)
	})
}

func TestSuspicionRestsAfterAHoldHasRunOut(t *testing.T) {
	for rest, last := range map[time.Duration]time.Duration{19 * time.Second: 200, 20 * time.Second: 2000} {
		synctest.Test(t, func(t *testing.T) {
			r := retry.NewStandard(backoffOf(100 * ms))
			sendTimes(t.Context(), r, errBusy)
			once(r, nil)
			time.Sleep(rest)
			wantTimes(t, rest.String(), sendTimes(t.Context(), r, errBusy), 0, 100, last)
		})
	}
}

func TestACanceledHoldDoesNotSuspendSuspicion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100 * ms))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		wantTimes(t, "the canceled call", sendTimes(ctx, r, errBusy), 0, 100)
		once(r, nil)
		wantTimes(t, "the next", sendTimes(t.Context(), r, errBusy), 0, 100, 2000)
	})
}

func TestALastAttemptIsNoProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100 * ms))
		takeDown(r)
		// The second attempt is a probe, 200 ms after its backoff. The last has the rest of MaxHold.
		wantTimes(t, "down", sendTimes(t.Context(), r, errBusy), 0, 300, 2200)
	})
}

// Other calls' probes show a busy client when the server is back, and how its backlog fares.
func TestAttemptTimeoutDoesNotShortenTheHoldOfABusyClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(backoffOf(100*ms), func(o *options) { o.AttemptTimeout = 500 * ms })
		takeDown(r)
		var others sync.WaitGroup
		for range 20 {
			others.Go(func() {
				time.Sleep(ms)
				sendTimes(t.Context(), r, errBusy)
			})
		}
		wantTimes(t, "busy", sendTimes(t.Context(), r, errBusy), 0, 300, 2200)
		others.Wait()
	})
}

// answerAfter makes a call that succeeds after took.
func answerAfter(r *retry.Standard, took time.Duration) {
	_ = retry.Run(context.Background(), r, func(context.Context) error { time.Sleep(took); return nil })
}

func TestASlowAnswerGivesNoTurn(t *testing.T) {
	const timeout = 90 * ms
	for _, tt := range []struct {
		reason      string
		option      func(*options)
		before, now time.Duration // how long answers take
		turns       int
	}{
		{"a prompt answer", func(*options) {}, ms, timeout / 3, 1},
		{"a slow one", func(*options) {}, ms, timeout / 2, 0},
		{"answers were that slow before", func(*options) {}, timeout / 2, timeout / 2, 1},
		{"a backlog cannot outgrow that timeout", func(o *options) { o.MaxHold = timeout }, ms, timeout / 2, 1},
		{"Adaptive has its own limit", func(o *options) { o.Adaptive = true }, ms, timeout / 2, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newHealthyCrowd(func(o *options) { o.AttemptTimeout = timeout }, tt.option)
			for range 20 {
				answerAfter(c.Standard, tt.before)
			}
			takeDown(c.Standard)
			c.add(t.Context(), 5, 80*ms, nil)
			answerAfter(c.Standard, tt.now)
			if got := c.sent(); got != tt.turns {
				t.Errorf("%s: %d retries went, want %d", tt.reason, got, tt.turns)
			}
			c.wg.Wait()
		})
	}
}

func TestAHoldThatRunsOutWhileAnswersAreSlowCannotPay(t *testing.T) {
	for _, tt := range []struct {
		quota retry.RateLimiter
		want  retry.Reason
	}{{ratelimit.NewTokenRateLimit(1 << 30), retry.QuotaExceeded}, {ratelimit.None, retry.AttemptsSpent}} {
		synctest.Test(t, func(t *testing.T) {
			var lastEvent retry.Event
			c := newHealthyCrowd(func(o *options) { o.RateLimiter, o.AttemptTimeout, o.MaxHold = tt.quota, 90*ms, 150*ms })
			for range 20 {
				answerAfter(c.Standard, ms)
			}
			takeDown(c.Standard)
			c.wg.Go(func() {
				time.Sleep(10 * ms)
				c.add(t.Context(), 1, 0, nil) // so that the line does not empty
				answerAfter(c.Standard, 60*ms)
			})
			observed := c.With(func(o *options) { o.Observe = func(_ context.Context, e retry.Event) { lastEvent = e } })
			err := retry.Run(t.Context(), observed, func(context.Context) error { return errBusy })
			c.wg.Wait()

			wantStop(t, err, tt.want)
			if tt.want != retry.QuotaExceeded {
				return
			}
			if !errors.As(err, new(ratelimit.QuotaExceededError)) || !strings.Contains(err.Error(), "backlog") {
				t.Errorf("the error is %q", err)
			}
			if lastEvent.Cost != 14 {
				t.Errorf("the event's cost is %d", lastEvent.Cost)
			}
		})
	}
}

func TestAWaitThatDoesNotFitPausesWhileTheDependencyIsDown(t *testing.T) {
	for _, tt := range []struct {
		reason  string
		down    bool
		hint    time.Duration
		maxHold time.Duration
		want    time.Duration
	}{
		{"it passes the deadline", true, 30 * time.Second, time.Second, 50 * ms},
		{"it is above MaxHint", true, time.Hour, time.Second, 50 * ms},
		{"the dependency is up", false, 30 * time.Second, time.Second, 0},
		{"holding is off", true, 30 * time.Second, 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := retry.NewStandard(func(o *options) { o.MaxHold = tt.maxHold })
			if tt.down {
				takeDown(r)
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			start := time.Now()
			sendTimes(ctx, r, retry.After(errThrottle, tt.hint))
			if took := time.Since(start); took != tt.want {
				t.Errorf("%s: took %v, want %v", tt.reason, took, tt.want)
			}
		})
	}
}
