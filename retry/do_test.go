package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

type status int

func (s status) Error() string       { return fmt.Sprint("status ", int(s)) }
func (s status) HTTPStatusCode() int { return int(s) }

var (
	errBusy     error = status(503)
	errThrottle error = status(429)
	errFatal          = errors.New("no such table")
)

func every(d time.Duration) retry.BackoffFunc {
	return func(int, error) (time.Duration, error) { return d, nil }
}

// A rig is a retryer with a backoff of 1 s, whose quota holds 400 of 500 tokens so that
// both gains and losses show.
type rig struct {
	*retry.Standard
	quota  *ratelimit.TokenRateLimit
	events []retry.Event
	calls  int
}

func newRig(optFns ...func(*retry.StandardOptions)) *rig {
	r := &rig{quota: ratelimit.NewTokenRateLimit(500)}
	_, _ = r.quota.GetToken(context.Background(), 100)
	r.Standard = retry.NewStandard(func(o *retry.StandardOptions) {
		o.Name, o.RateLimiter, o.Backoff = "db", r.quota, every(time.Second)
		o.Observe = func(_ context.Context, e retry.Event) { r.events = append(r.events, e) }
		for _, fn := range optFns {
			fn(o)
		}
	})
	return r
}

// do runs an op that returns each of errs in turn, and then the last for good.
func (r *rig) do(ctx context.Context, errs ...error) error {
	r.calls = 0
	_, err := retry.Do(ctx, r.Standard, func(context.Context) (int, error) {
		r.calls++
		return 0, errs[min(r.calls, len(errs))-1]
	})
	return err
}

func (r *rig) want(t *testing.T, calls int, balance uint) {
	t.Helper()
	if r.calls != calls || r.quota.Remaining() != balance {
		t.Errorf("%d attempts and %d tokens, want %d and %d", r.calls, r.quota.Remaining(), calls, balance)
	}
}

func wantStop(t *testing.T, err error, reason retry.Reason, matches ...error) {
	t.Helper()
	var stop *retry.Error
	if !errors.As(err, &stop) || stop.Reason != reason {
		t.Fatalf("got %v, want a stop for %v", err, reason)
	}
	for _, target := range matches {
		if !errors.Is(err, target) {
			t.Errorf("%v does not match %v", err, target)
		}
	}
}

func TestAccounting(t *testing.T) {
	for _, tt := range []struct {
		reason  string
		errs    []error
		calls   int
		balance uint
	}{
		{"a first success deposits", []error{nil}, 1, 401},
		{"a fatal first attempt is free", []error{errFatal}, 1, 400},
		{"a retry that succeeds is refunded, and earns nothing", []error{errBusy, nil}, 2, 400},
		{"only the retry that succeeds is refunded", []error{errBusy, errBusy, nil}, 3, 386},
		{"a retry that ends in an unknown error is refunded", []error{errBusy, errFatal}, 2, 400},
		{"the last attempt buys no retry", []error{errBusy}, 3, 372},
		{"throttles are cheaper", []error{errThrottle}, 3, 390},
	} {
		for _, observed := range []bool{true, false} { // Do has a path for each
			t.Run(tt.reason, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					r := newRig(func(o *retry.StandardOptions) {
						if !observed {
							o.Observe = nil
						}
					})
					err, last := r.do(t.Context(), tt.errs...), tt.errs[len(tt.errs)-1]
					r.want(t, tt.calls, tt.balance)
					if retry.Classify(last) != retry.Fatal {
						wantStop(t, err, retry.AttemptsSpent, last)
					} else if err != last { //nolint:errorlint // it must not be wrapped
						t.Errorf("got %v, want %v itself", err, last)
					}
				})
			})
		}
	}
}

func TestEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		_ = r.do(t.Context(), errThrottle, errBusy, nil)
		_ = r.do(t.Context(), errFatal)
		_, _ = r.quota.GetToken(t.Context(), 381)
		_ = r.do(t.Context(), errBusy, errBusy)
		want := []retry.Event{
			{Attempt: 1, Err: errThrottle, Class: retry.Throttle, Outcome: retry.Retrying, Delay: time.Second, Cost: 5, Balance: 395},
			{Attempt: 2, Err: errBusy, Class: retry.Transient, Outcome: retry.Retrying, Delay: time.Second, Cost: 14, Balance: 381},
			{Attempt: 3, Outcome: retry.Succeeded, Cost: 14, Balance: 395},
			{Attempt: 1, Err: errFatal, Outcome: retry.Failed, Balance: 395},
			{Attempt: 1, Err: errBusy, Class: retry.Transient, Outcome: retry.Retrying, Delay: time.Second, Cost: 14},
			{Attempt: 2, Err: errBusy, Class: retry.Transient, Outcome: retry.Stopped, Reason: retry.QuotaExceeded, Cost: 14},
		}
		for i := range want {
			want[i].Name, want[i].HasBalance = "db", true
		}
		if diff := cmp.Diff(want, r.events, cmpopts.EquateErrors()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestQuotaRefusal(t *testing.T) {
	r := newRig(func(o *retry.StandardOptions) { o.RetryCost = 501 })
	err := r.do(t.Context(), errBusy)
	wantStop(t, err, retry.QuotaExceeded, errBusy, ratelimit.QuotaExceededError{Available: 400, Requested: 501})
	r.want(t, 1, 400)
	const want = `status 503; gave up on "db" after 1 attempt (this client's decision, not the server's): retry quota exceeded, 400 available, 501 requested`
	if err.Error() != want {
		t.Errorf("got  %s\nwant %s", err, want)
	}
}

func TestCancelDuringBackoffRefunds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start, why := newRig(), time.Now(), errors.New("shutting down")
		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(time.Millisecond, func() { cancel(why) })
		err := r.do(ctx, errBusy)
		wantStop(t, err, retry.Canceled, errBusy, context.Canceled, why)
		r.want(t, 1, 400)
		last := r.events[len(r.events)-1]
		if last.Outcome != retry.Abandoned || last.Reason != retry.Canceled {
			t.Errorf("the call ended as %v, %v", last.Outcome, last.Reason)
		}
		if last.Cost != 14 {
			t.Errorf("%d tokens were refunded", last.Cost)
		}
		if time.Since(start) != time.Millisecond || (&url.Error{Err: err}).Timeout() {
			t.Errorf("returned after %v, or passes for a timeout", time.Since(start))
		}

		wantStop(t, r.do(ctx, nil), retry.Canceled, context.Canceled)
		r.want(t, 0, 400)
	})
}

func TestDeadlineStopsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
		defer cancel()
		err := r.do(ctx, errBusy)
		wantStop(t, err, retry.Deadline, errBusy, context.DeadlineExceeded)
		r.want(t, 2, 386)
		if time.Since(start) != time.Second || !(&url.Error{Err: err}).Timeout() {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestCallersOwnDeadlineIsNotTransient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := retry.Do(ctx, r.Standard, func(ctx context.Context) (int, error) { <-ctx.Done(); return 0, ctx.Err() })
		wantStop(t, err, retry.Deadline, context.DeadlineExceeded)
		if len(r.events) != 1 || r.events[0].Class != retry.Fatal {
			t.Errorf("the events are %+v", r.events)
		}
	})
}

func TestDeadlineAndAWaitForTokens(t *testing.T) {
	// The tokens come after 14 s, and the backoff takes 1 s more.
	for timeout, wantAfter := range map[time.Duration]time.Duration{14500 * time.Millisecond: 14 * time.Second, 5 * time.Second: 5 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = time.Hour })
			_, _ = quota.GetToken(t.Context(), 500)
			r, start := newRig(func(o *retry.StandardOptions) { o.RateLimiter = quota }), time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			wantStop(t, r.do(ctx, errBusy), retry.Deadline, errBusy, context.DeadlineExceeded)
			if after := time.Since(start); after != wantAfter || quota.Remaining() != uint(after/time.Second) {
				t.Errorf("returned after %v, with %d tokens", after, quota.Remaining())
			}
		})
	}
}

func TestQueueingCountsTowardsLaterBackoffs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = time.Hour })
		_, _ = quota.GetToken(t.Context(), 500)
		r := newRig(func(o *retry.StandardOptions) {
			o.RateLimiter, o.Backoff, o.MaxAttempts = quota, every(4*time.Second), 5
		})
		_ = r.do(t.Context(), errBusy)
		// The trickle pays for a retry every 14 s, so each queues for 10 s or more.
		for i, want := range []time.Duration{4 * time.Second, 2 * time.Second, time.Second, time.Second / 2} {
			if got := r.events[i].Delay; got != want {
				t.Errorf("retry %d backs off for %v, want %v", i+1, got, want)
			}
		}
	})
}

func TestHints(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(), time.Now()
		if err := r.do(t.Context(), retry.After(errBusy, 59*time.Second), nil); err != nil {
			t.Fatal(err)
		}
		if waited := time.Since(start); waited < 59*time.Second || waited > 59*time.Second*6/5 {
			t.Errorf("waited %v", waited)
		}
		if r.events[0].Cost != 14 {
			t.Errorf("paid %d", r.events[0].Cost)
		}
		for _, hint := range []time.Duration{time.Minute + 1, math.MaxInt64} {
			wantStop(t, r.do(t.Context(), retry.After(errFatal, hint)), retry.HintTooLong, errFatal)
			r.want(t, 1, 400)
		}
	})
}

func TestAttemptTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
		var last context.Context
		hang := func(ctx context.Context) (int, error) {
			<-ctx.Done()
			last = ctx
			return 0, errFatal // as from a library that hides the context's error
		}
		_, err := retry.Do(t.Context(), r.Standard, hang)
		wantStop(t, err, retry.AttemptsSpent, errFatal)
		r.want(t, 0, 372)

		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := retry.Do(ctx, r.Standard, hang); err != errFatal { //nolint:errorlint // it must not be wrapped
			t.Errorf("when the caller's own context ends: %v", err)
		}

		_, err = retry.Do(t.Context(), r.Standard, func(ctx context.Context) (int, error) {
			_, err := hang(ctx)
			return 0, retry.Mark(err, retry.Fatal)
		})
		if errors.As(err, new(*retry.Error)) {
			t.Errorf("a mark was overruled: %v", err)
		}

		_, _ = retry.Do(t.Context(), r.Standard, func(ctx context.Context) (int, error) { last = ctx; return 0, nil })
		if last.Err() == nil {
			t.Error("the attempt's context outlived it")
		}
	})
}

func TestNestedLoopsDoNotMultiply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner, total := newRig(), 0
		outer := newRig(func(o *retry.StandardOptions) { o.Classify = func(error) retry.Class { return retry.Transient } })
		_, _ = retry.Do(t.Context(), outer.Standard, func(ctx context.Context) (int, error) {
			err := inner.do(ctx, retry.Mark(errBusy, retry.Transient))
			total += inner.calls
			return 0, fmt.Errorf("inner: %w", err)
		})
		if total != 3 {
			t.Errorf("%d attempts, want 3", total)
		}
	})
}

type brokenLimiter struct{ refuse error }

func (brokenLimiter) AddTokens(uint) error { return errFatal }
func (l brokenLimiter) GetToken(context.Context, uint) (func() error, error) {
	return func() error { return errFatal }, l.refuse
}

func TestBrokenLimiterLosesNoResult(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errDown := errors.New("limiter down")
		for failures, refuse := range []error{nil, nil, errDown} {
			r := newRig(func(o *retry.StandardOptions) { o.RateLimiter = brokenLimiter{refuse} })
			result, err := retry.Do(t.Context(), r.Standard, func(context.Context) (string, error) {
				r.calls++
				if r.calls <= failures {
					return "partial", errBusy
				}
				return "whole", nil
			})
			succeeded := result == "whole" && err == nil
			if refuse == nil && !succeeded {
				t.Errorf("got %q, %v; want the retry's result", result, err)
			}
			if refuse != nil && result != "partial" {
				t.Errorf("got %q, %v; want the first attempt's result", result, err)
			}
			if refuse != nil {
				wantStop(t, err, retry.QuotaExceeded, errBusy, errDown)
			}
		}
	})
}

func TestBadOptions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(func(o *retry.StandardOptions) {
			*o = retry.StandardOptions{MaxAttempts: -1, BaseDelay: -1, MaxBackoff: math.MinInt64, MaxHint: -1, AttemptTimeout: -1, RetryCost: 14}
		}), time.Now()
		wantStop(t, r.do(t.Context(), retry.After(errBusy, -time.Hour)), retry.AttemptsSpent)
		if r.calls != 3 || time.Since(start) != 0 {
			t.Errorf("%d attempts in %v, want 3 at once", r.calls, time.Since(start))
		}
		for range 17 {
			_ = r.do(t.Context(), errBusy)
		}
		wantStop(t, r.do(t.Context(), errBusy), retry.QuotaExceeded) // nil meant the default quota
	})
}

func TestBackoffErrorStops(t *testing.T) {
	errEnough := errors.New("enough")
	r := newRig(func(o *retry.StandardOptions) {
		o.Backoff = retry.BackoffFunc(func(int, error) (time.Duration, error) { return 0, errEnough })
	})
	wantStop(t, r.do(t.Context(), errBusy), retry.AttemptsSpent, errBusy, errEnough)
	r.want(t, 1, 400)
}

func TestAPanicLosesNoTokens(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout, o.Observe = timeout, nil })
			var last context.Context
			defer func() {
				if recover() != "boom" {
					t.Error("the panic was lost")
				}
				if timeout > 0 && last.Err() == nil {
					t.Error("the panic left its attempt's timeout running")
				}
				r.want(t, 2, 400)
			}()
			_, _ = retry.Do(t.Context(), r.Standard, func(ctx context.Context) (int, error) {
				last = ctx
				r.calls++
				if r.calls == 2 {
					panic("boom")
				}
				return 0, errBusy
			})
		})
	}
}

func TestPanicPassesThrough(t *testing.T) {
	defer func() {
		if p := recover(); p != "boom" {
			t.Errorf("recovered %v", p)
		}
	}()
	_, _ = retry.Do(t.Context(), retry.NewStandard(), func(context.Context) (int, error) { panic("boom") })
}

func TestCallSettlesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.RateLimiter = mintingLimiter{o.RateLimiter} })
		call := r.Begin(t.Context())
		if again, _ := call.Next(errBusy); !again {
			t.Fatal("no retry")
		}
		r.want(t, 0, 386)
		call.Abandon()
		call.Abandon()
		_, _ = call.Next(nil)
		r.want(t, 0, 400)

		call = r.Begin(t.Context())
		wantStop(t, call.Final(errBusy), retry.NotReplayable, errBusy)
		r.want(t, 0, 400)
	})
}

// mintingLimiter has a release that refunds each time, like the AWS SDK's.
type mintingLimiter struct{ retry.RateLimiter }

func (l mintingLimiter) GetToken(ctx context.Context, cost uint) (func() error, error) {
	_, err := l.RateLimiter.GetToken(ctx, cost)
	return func() error { return l.AddTokens(cost) }, err
}

func TestSecretsStayOutOfErrorsAndLogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		r := newRig(func(o *retry.StandardOptions) { o.Observe = retry.LogObserver(textLogger(&log)) })
		failure := &url.Error{Op: "Get", URL: "https://ann:s3cret@example.com/a?token=s3cret#s3cret", Err: errBusy}
		err := r.do(t.Context(), errors.Join(errFatal, fmt.Errorf("loading: %w", failure)))
		for _, text := range []string{err.Error(), log.String()} {
			if strings.Contains(text, "s3cret") || !strings.Contains(text, "https://example.com/a") {
				t.Errorf("got %s", text)
			}
		}
	})
}
