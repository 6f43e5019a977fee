package migrate

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	retrygo "github.com/avast/retry-go/v4"
	"github.com/cenkalti/backoff/v5"
	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

var (
	errKnown   = io.ErrUnexpectedEOF // to retry.Classify
	errUnknown = errors.New("unknown")
)

// An op is one attempt, which is given its number, from 1.
type op func(ctx context.Context, attempt int) error

func always(err error) op { return func(context.Context, int) error { return err } }

// A loop is one library's way to retry.
type loop func(context.Context, func(context.Context) error) error

func withBackoff(opts ...backoff.RetryOption) loop {
	return func(ctx context.Context, attempt func(context.Context) error) error {
		_, err := backoff.Retry(ctx, func() (int, error) { return 0, attempt(ctx) }, opts...)
		return err
	}
}

func withRetryGo(opts ...retrygo.Option) loop {
	return func(ctx context.Context, attempt func(context.Context) error) error {
		return retrygo.Do(func() error { return attempt(ctx) }, append(opts, retrygo.Context(ctx))...)
	}
}

func withOurs(optFns ...func(*retry.StandardOptions)) loop {
	return func(ctx context.Context, attempt func(context.Context) error) error {
		return retry.Run(ctx, retry.NewStandard(optFns...), attempt)
	}
}

// within gives l a deadline.
func (l loop) within(limit time.Duration) loop {
	return func(ctx context.Context, attempt func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return l(ctx, attempt)
	}
}

// A history is how one call went.
type history struct {
	attempts int
	waits    []time.Duration // between attempts
	took     time.Duration
	err      error
}

// run makes one call, in fake time.
func (l loop) run(t *testing.T, o op) (h history) {
	synctest.Test(t, func(t *testing.T) {
		start, ended := time.Now(), time.Now()
		h.err = l(t.Context(), func(ctx context.Context) error {
			if h.attempts++; h.attempts > 1 {
				h.waits = append(h.waits, time.Since(ended))
			}
			defer func() { ended = time.Now() }()
			return o(ctx, h.attempts)
		})
		h.took = time.Since(start)
	})
	return h
}

func want[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func attempts(n int) func(*retry.StandardOptions) {
	return func(o *retry.StandardOptions) { o.MaxAttempts = n }
}

func TestTheCountIncludesTheFirstAttempt(t *testing.T) {
	for name, l := range map[string]loop{
		"backoff": withBackoff(backoff.WithMaxTries(4)), "retry-go": withRetryGo(retrygo.Attempts(4)), "ours": withOurs(attempts(4)),
	} {
		want(t, name, l.run(t, always(errKnown)).attempts, 4)
	}
}

func TestWhichErrorsAreRetried(t *testing.T) {
	isKnown := func(err error) bool { return errors.Is(err, errKnown) }
	everything := func(o *retry.StandardOptions) { o.Classify = func(error) retry.Class { return retry.Transient } }
	for name, tt := range map[string]struct {
		loop loop
		want int
	}{
		"backoff":               {withBackoff(backoff.WithMaxTries(3)), 3},
		"retry-go":              {withRetryGo(retrygo.Attempts(3)), 3},
		"ours with Classify":    {withOurs(everything), 3},
		"retry-go with RetryIf": {withRetryGo(retrygo.RetryIf(isKnown)), 1},
		"ours":                  {withOurs(), 1},
	} {
		want(t, name, tt.loop.run(t, always(errUnknown)).attempts, tt.want)
	}
}

func TestNoLimit(t *testing.T) {
	patient := func(o *retry.StandardOptions) { o.MaxAttempts, o.RateLimiter = math.MaxInt, ratelimit.None }
	for name, l := range map[string]loop{
		"backoff":  withBackoff(backoff.WithMaxElapsedTime(0)),
		"retry-go": withRetryGo(retrygo.UntilSucceeded(), retrygo.MaxDelay(time.Minute)),
		"ours":     withOurs(patient),
	} {
		h := l.run(t, func(_ context.Context, attempt int) error {
			if attempt < 200 {
				return errKnown
			}
			return nil
		})
		want(t, name, h.attempts, 200)
	}
}

// spread returns the shortest and the longest that a wait was in many calls. The first is number 0.
func spread(t *testing.T, l loop, number int) (shortest, longest time.Duration) {
	var waits []time.Duration
	for range 200 {
		waits = append(waits, l.run(t, always(errKnown)).waits[number])
	}
	return slices.Min(waits), slices.Max(waits)
}

// wantSpread checks that waits fill the range from low to high, to within a fifth of it.
func wantSpread(t *testing.T, name string, l loop, number int, low, high time.Duration) {
	t.Helper()
	shortest, longest := spread(t, l, number)
	slack := (high - low) / 5
	if shortest < low || shortest > low+slack {
		t.Errorf("%s: the shortest wait is %v, want about %v", name, shortest, low)
	}
	if longest > high || longest < high-slack {
		t.Errorf("%s: the longest wait is %v, want about %v", name, longest, high)
	}
}

func TestTheFirstAndTheLongestWait(t *testing.T) {
	const ms, first, longest = time.Millisecond, time.Second, 4 * time.Second
	exponential := backoff.NewExponentialBackOff()
	exponential.InitialInterval, exponential.MaxInterval = first, longest
	theirs := withBackoff(backoff.WithBackOff(exponential), backoff.WithMaxTries(7))
	wantSpread(t, "InitialInterval is the middle", theirs, 0, 500*ms, 1500*ms)
	wantSpread(t, "so is MaxInterval", theirs, 5, 2000*ms, 6000*ms)

	theirs = withRetryGo(retrygo.Delay(first), retrygo.MaxDelay(longest), retrygo.Attempts(7))
	wantSpread(t, "Delay is the least", theirs, 0, first, 1100*ms)
	wantSpread(t, "MaxDelay", theirs, 5, longest, longest)

	ours := withOurs(attempts(8), func(o *retry.StandardOptions) { o.BaseDelay, o.MaxBackoff = first, longest })
	wantSpread(t, "BaseDelay is the most", ours, 0, 0, first)
	wantSpread(t, "so is MaxBackoff", ours, 5, 0, longest)
}

// ownSchedule is the code that the page shows.
func ownSchedule(o *retry.StandardOptions) {
	o.MaxHold = 0 // or a wait may be longer
	o.Backoff = retry.BackoffFunc(func(attempt int, _ error) (time.Duration, error) {
		return time.Duration(attempt) * 100 * time.Millisecond, nil
	})
}

// A linear is a backoff.BackOff that waits 100 ms longer each time.
type linear struct{ wait time.Duration }

func (l *linear) Reset() { l.wait = 0 }

func (l *linear) NextBackOff() time.Duration {
	l.wait += 100 * time.Millisecond
	return l.wait
}

func TestAScheduleOfYourOwn(t *testing.T) {
	const ms = time.Millisecond
	for name, l := range map[string]loop{
		"backoff": withBackoff(backoff.WithBackOff(&linear{}), backoff.WithMaxTries(4)),
		"retry-go": withRetryGo(retrygo.Attempts(4), retrygo.DelayType(func(n uint, _ error, _ *retrygo.Config) time.Duration {
			return time.Duration(n) * 100 * ms
		})),
		"ours": withOurs(ownSchedule, attempts(4)),
	} {
		want(t, name, l.run(t, always(errKnown)).waits, []time.Duration{100 * ms, 200 * ms, 300 * ms})
	}
}

// forAMinute stands in for WithMaxElapsedTime. Each call needs its own start, and so its own Backoff.
func forAMinute(ctx context.Context, attempt func(context.Context) error) error {
	r := retry.NewStandard(attempts(100))
	start := time.Now()
	limited := r.With(func(o *retry.StandardOptions) {
		o.Backoff = retry.BackoffFunc(func(int, error) (time.Duration, error) {
			if time.Since(start) > time.Minute {
				return 0, errors.New("a minute has passed")
			}
			return time.Second, nil
		})
	})
	return retry.Run(ctx, limited, attempt)
}

func TestALimitOnTheTime(t *testing.T) {
	// Each attempt takes 40 s, so the second is under way when the minute is over.
	slow := func(ctx context.Context, _ int) error {
		select {
		case <-time.After(40 * time.Second):
			return errKnown
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	everySecond := backoff.WithBackOff(backoff.NewConstantBackOff(time.Second))
	for name, tt := range map[string]struct {
		loop loop
		want time.Duration
	}{
		"WithMaxElapsedTime":  {withBackoff(everySecond, backoff.WithMaxElapsedTime(time.Minute)), 81 * time.Second},
		"ours with a Backoff": {forAMinute, 81 * time.Second},
		"retry-go's Context":  {withRetryGo().within(time.Minute), time.Minute},
		"ours with a context": {withOurs().within(time.Minute), time.Minute},
	} {
		want(t, name, tt.loop.run(t, slow).took, tt.want)
	}
}

func TestAnErrorThatEndsTheLoop(t *testing.T) {
	type outcome struct {
		Attempts      int
		Is, Unwrapped bool
	}
	for name, tt := range map[string]struct {
		loop      loop
		err       error
		unwrapped bool
	}{
		"Permanent":     {withBackoff(), backoff.Permanent(errKnown), true},
		"Unrecoverable": {withRetryGo(), retrygo.Unrecoverable(errKnown), false},
		"Mark":          {withOurs(), retry.Mark(errKnown, retry.Fatal), false},
	} {
		h := tt.loop.run(t, always(tt.err))
		unwrapped := h.err == errKnown //nolint:errorlint // programs that compare so are what the row is about
		want(t, name, outcome{h.attempts, errors.Is(h.err, errKnown), unwrapped}, outcome{1, true, tt.unwrapped})
	}
}

func TestAServersWait(t *testing.T) {
	want(t, "RetryAfter", withBackoff(backoff.WithMaxTries(2)).run(t, always(backoff.RetryAfter(10))).waits[0], 10*time.Second)
	if wait := withOurs().run(t, always(retry.After(errUnknown, 10*time.Second))).waits[0]; wait < 10*time.Second || wait > 12*time.Second {
		t.Errorf("After waited %v, want 10 s and up to a fifth more", wait)
	}
	want(t, "attempts after a wait above MaxHint", withOurs().run(t, always(retry.After(errUnknown, time.Hour))).attempts, 1)
}

func TestHearingOfRetries(t *testing.T) {
	var notified, onRetry, retrying int
	withBackoff(backoff.WithMaxTries(3), backoff.WithNotify(func(error, time.Duration) { notified++ })).run(t, always(errKnown))
	withRetryGo(retrygo.Attempts(3), retrygo.OnRetry(func(uint, error) { onRetry++ })).run(t, always(errKnown))
	withOurs(func(o *retry.StandardOptions) {
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Outcome == retry.Retrying {
				retrying++
			}
		}
	}).run(t, always(errKnown))
	want(t, "WithNotify", notified, 2)
	want(t, "OnRetry, which also hears of the last failure", onRetry, 3)
	want(t, "Observe", retrying, 2)
}
