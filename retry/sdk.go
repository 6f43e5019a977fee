package retry

import (
	"context"
	"sync/atomic"
	"time"
)

// This file makes Standard an aws.RetryerV2. The SDK owns the loop, and calls, for
// each attempt: GetAttemptToken; after it, the release of the retry that led to
// it and then its own; and on failure IsErrorRetryable, GetRetryToken and RetryDelay.

// IsErrorRetryable reports whether err is of a class other than [Fatal].
func (r *Standard) IsErrorRetryable(err error) bool {
	return r.examine(err, false).class != Fatal
}

// GetInitialToken returns the func that settles an attempt, given its error.
func (r *Standard) GetInitialToken() func(error) error { return r.releaseAttempt }

// GetAttemptToken is GetInitialToken with a context. It never fails.
func (r *Standard) GetAttemptToken(ctx context.Context) (func(error) error, error) {
	if r.opts.Observe == nil {
		return r.releaseAttempt, nil
	}
	return r.observedRelease(ctx), nil
}

func (r *Standard) observedRelease(ctx context.Context) func(error) error {
	if r.attachedCall(ctx) != nil {
		return r.releaseAttempt // Attach reports the success, with its attempt number
	}
	return func(err error) error {
		if err == nil {
			_ = r.settleAttempt(nil)
			call := r.Begin(ctx)
			call.end(Succeeded, 0)
		}
		return nil
	}
}

// settleAttempt deposits for a success, unless it was a retry's. The SDK does not
// say which it was, but has just released the retry if so, and r.refunded counts
// those. Concurrent calls may take each other's counts; the sum is the same.
func (r *Standard) settleAttempt(err error) error {
	if err != nil {
		return nil
	}
	for n := r.refunded.Load(); n > 0; n = r.refunded.Load() {
		if r.refunded.CompareAndSwap(n, n-1) {
			return nil
		}
	}
	r.deposit()
	return nil
}

// GetRetryToken pays for a retry after opErr, or returns an [*Error]. The func that
// it returns settles the retry, given its error.
func (r *Standard) GetRetryToken(ctx context.Context, opErr error) (func(error) error, error) {
	var (
		stop    *Error
		release func() error
	)
	if f, attached := r.examine(opErr, false), r.attachedCall(ctx); attached != nil {
		stop = attached.buyRetry(f)
		release = attached.release
	} else {
		// The backoff depends on the attempt number, so only the hint is known here.
		call := Call{r: r, ctx: ctx, last: f}
		stop = call.buyRetry(f.hint)
		release = call.release
	}
	if stop != nil {
		stop.omitLast = true
		return nil, stop
	}
	return r.settleRetry(release), nil
}

func (r *Standard) settleRetry(release func() error) func(error) error {
	var settled atomic.Bool
	return func(err error) error {
		if !settled.Swap(true) && err == nil {
			if release != nil {
				_ = release()
			}
			r.refunded.Add(1)
		}
		return nil
	}
}

// RetryDelay returns the wait after the given attempt, counted from 1. It never
// fails: the SDK has paid by now, and would keep the tokens and lose opErr.
func (r *Standard) RetryDelay(attempt int, opErr error) (time.Duration, error) {
	f := r.examine(opErr, false)
	if f.call != nil && f.call.r == r {
		return f.call.backoff, nil // chosen by GetRetryToken
	}
	delay, _ := r.delay(attempt, f)
	return delay, nil
}
