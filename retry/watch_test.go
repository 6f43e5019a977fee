package retry_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// signaled is an error that came with the signal not to retry.
type signaled struct{ error }

func (e signaled) Unwrap() error    { return e.error }
func (signaled) RetryRefused() bool { return true }

func TestWhichCallsHaveGivenUp(t *testing.T) {
	slow := errors.New("the attempt lasts until the deadline")
	transient, throttle := retry.Mark(errors.New("busy"), retry.Transient), retry.Mark(errors.New("slow down"), retry.Throttle)
	tooLong := retry.After(throttle, time.Minute)
	oneAttempt := func(o *retry.StandardOptions) { o.MaxAttempts = 1 }
	adaptive := func(o *retry.StandardOptions) { o.Adaptive = true }
	tokens := func(n uint) func(*retry.StandardOptions) {
		return func(o *retry.StandardOptions) { o.RateLimiter = ratelimit.NewTokenRateLimit(n) }
	}
	for _, row := range []struct {
		reason  string
		option  func(*retry.StandardOptions)
		once    bool    // the request cannot be repeated
		answers []error // one for each attempt
		want    bool
	}{
		{reason: "its attempts are spent", answers: []error{transient, transient, transient}, want: true},
		{reason: "its retry succeeds", answers: []error{transient, nil}},
		{reason: "its retry gets a final answer", answers: []error{transient, errFatal}},
		{reason: "one attempt is slow", answers: []error{slow}},
		{reason: "its retry is slow", answers: []error{transient, slow}, want: true},
		{reason: "a wait does not fit", answers: []error{tooLong}},
		{reason: "a second wait does not fit", answers: []error{throttle, tooLong}, want: true},
		{reason: "the quota refuses a first retry", option: tokens(0), answers: []error{transient}},
		{reason: "the quota refuses a second", option: tokens(14), answers: []error{transient, transient}, want: true},
		{reason: "it has one attempt", option: oneAttempt, answers: []error{transient}},
		{reason: "it cannot be repeated", once: true, answers: []error{transient}},
		{reason: "it gets the signal", answers: []error{signaled{transient}}, want: true},
		{reason: "it gets the signal, and has one attempt", option: oneAttempt, answers: []error{signaled{transient}}, want: true},
		{reason: "it gets the signal, and cannot be repeated", once: true, answers: []error{signaled{transient}}, want: true},
		{reason: "the signal comes with a final answer", answers: []error{signaled{errFatal}}},
		{reason: "the signal stops the retry of a throttle", answers: []error{signaled{throttle}}, want: true},
		{reason: "but not under Adaptive", option: adaptive, answers: []error{signaled{throttle}, nil}},
		{reason: "where it still stops that of a fault", option: adaptive, answers: []error{signaled{transient}}, want: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			ctx, gaveUp := retry.Watch(ctx)
			r := retry.NewStandard()
			if row.option != nil {
				r = retry.NewStandard(row.option)
			}
			call := r.Begin(ctx)
			for i, err := range row.answers {
				if errors.Is(err, slow) {
					<-ctx.Done()
					err = ctx.Err()
				}
				replay := retry.ReplaySafe
				if row.once {
					replay = retry.ReplayNever
				}
				again, _ := call.Decide(err, replay)
				if again = again && call.Wait() == nil; again != (i+1 < len(row.answers)) {
					t.Fatalf("%s: after attempt %d, again is %v", row.reason, i+1, again)
				}
			}
			if gaveUp() != row.want {
				t.Errorf("%s: gave up is %v", row.reason, gaveUp())
			}
		})
	}
}
