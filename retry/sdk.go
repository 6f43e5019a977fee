package retry

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pace"
	"github.com/retryquota/retryquota/internal/pause"
)

// This file makes Standard an aws.RetryerV2. The SDK owns the loop. Before each attempt it calls
// GetAttemptToken. After the attempt it calls the func from GetRetryToken, if this was a retry,
// and then the func from GetAttemptToken. After a failure it goes on to IsErrorRetryable,
// GetRetryToken and RetryDelay.
//
// Under Attach an attachedCall does the bookkeeping, and the release funcs do nothing.

// IsErrorRetryable reports whether err is of a class other than [Fatal].
func (r *Standard) IsErrorRetryable(err error) bool {
	return err != nil && r.examine(err).class != Fatal
}

// GetInitialToken returns the func that settles an attempt, given its error.
func (r *Standard) GetInitialToken() func(error) error { return r.releaseAttempt }

// GetAttemptToken is GetInitialToken with a context. Under Adaptive it waits for the
// attempt's turn, and returns an [*Error] if it gets no turn. It fails for no other reason.
func (r *Standard) GetAttemptToken(ctx context.Context) (func(error) error, error) {
	if call := r.attachedCall(ctx); call != nil {
		call.adopt(r)
		return releaseNothing, nil
	}
	if r.pacer.Active() {
		return r.paceSDKAttempt(ctx)
	}
	if r.opts.Observe != nil {
		return r.observedRelease(ctx, pace.Call{}), nil
	}
	return r.releaseAttempt, nil
}

func releaseNothing(error) error { return nil }

func (r *Standard) observedRelease(ctx context.Context, turn pace.Call) func(error) error {
	return func(err error) error {
		r.bareAttemptEnded(turn, err)
		_ = r.settleAttempt(err)
		if err == nil {
			call := r.begin(ctx)
			call.end(Succeeded, 0, nil)
		}
		return nil
	}
}

func (r *Standard) settleUnpacedAttempt(err error) error {
	r.unpacedAttemptEnded(err)
	return r.settleAttempt(err)
}

// settleAttempt deposits for a first attempt's success, and not for a retry's. The SDK does not
// say which it was, but it releases a retry's tokens just before, and r.refunded counts those
// releases. Concurrent calls may take each other's counts; the sum is the same.
//
// No failure deposits here, not even a 404: the client may yet retry it by a rule of its own.
func (r *Standard) settleAttempt(err error) error {
	if err != nil {
		return nil
	}
	for n := r.refunded.Load(); n > 0; n = r.refunded.Load() {
		if r.refunded.CompareAndSwap(n, n-1) {
			return nil
		}
	}
	r.firstAttemptSucceeded(r.gate.began()) // the SDK does not say when the attempt began
	return nil
}

// GetRetryToken pays for a retry after opErr, or returns an [*Error]. The func that
// it returns settles the retry, given its error.
func (r *Standard) GetRetryToken(ctx context.Context, opErr error) (func(error) error, error) {
	if call := r.attachedCall(ctx); call != nil {
		if err := call.buyRetry(opErr); err != nil {
			return nil, err
		}
		return releaseNothing, nil
	}

	call := r.begin(ctx)
	call.last, call.maxAttempts = r.examine(opErr), math.MaxInt
	clientsRule := call.last.retryBySDK()
	d := call.decide(ReplaySafe, time.Now())
	call.attempt = d.retry
	if d.outcome == Stopped {
		call.stop(d.reason, d.cause)
	} else if err := call.pay(ctx); err != nil {
		call.refuse(err)
	} else {
		call.observe(Retrying, 0, call.attempt.delay())
		return r.settleRetry(ctx, call.attempt.release, clientsRule), nil
	}
	call.final.(*Error).omitLast = true //nolint:errorlint // a stop is never wrapped
	return nil, call.final
}

// retryBySDK is for a failure that the SDK's loop wants to retry. If that is by a rule of the
// client's own, such as clock skew or an added error code, it makes f Transient and returns true.
func (f *failure) retryBySDK() (clientsRule bool) {
	if f.class != Fatal {
		return false
	}
	f.class = Transient
	return true
}

// settleRetry returns the func that settles a retry without Attach. If the retry was by the
// client's own rule, only a success refunds it: what looks Fatal here may be that fault again.
func (r *Standard) settleRetry(ctx context.Context, release func() error, clientsRule bool) func(error) error {
	var settled atomic.Bool
	return func(err error) error {
		if settled.Swap(true) {
			return nil
		}
		if err == nil {
			r.refunded.Add(1)
		} else if f := r.examine(err); clientsRule || ctx.Err() != nil || f.health() == unhealthy {
			return nil
		}
		if release != nil {
			_ = release()
		}
		return nil
	}
}

// RetryDelay returns the wait after the given attempt, counted from 1. It never
// fails: the SDK has paid by now, and would keep the tokens and lose opErr.
func (r *Standard) RetryDelay(attempt int, opErr error) (time.Duration, error) {
	if canBeKey(opErr) {
		if decided, ok := r.sdkDelays.LoadAndDelete(opErr); ok {
			return *decided.(*time.Duration), nil
		}
	}
	f := r.examine(opErr)
	backoff, _ := r.backoff(attempt, &f, pause.NoDeadline)
	return max(backoff, r.spreadHint(f.hint, pause.NoDeadline)), nil
}

// leaveDelay makes the next RetryDelay for opErr return delay, unless forget is called first.
// RetryDelay gets no context, so only the error can lead it to what an attached call has
// decided. The SDK makes a new error for each attempt. Calls that fail with one shared error at
// the same instant may swap their delays, or draw new ones.
func (d *dependency) leaveDelay(opErr error, delay time.Duration) (forget func()) {
	if !canBeKey(opErr) {
		return nil // RetryDelay draws again
	}
	d.sdkDelays.Store(opErr, &delay)
	return func() { d.sdkDelays.CompareAndDelete(opErr, &delay) }
}

// canBeKey reports whether a map can find err again. Comparing panics if err holds a slice
// by value, and is false if it holds a NaN. Asking package reflect instead would allocate.
func canBeKey(err error) (ok bool) {
	defer func() { _ = recover() }()
	return err == err //nolint:errorlint,gocritic // the comparison is the test
}
