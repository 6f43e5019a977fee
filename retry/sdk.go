package retry

import (
	"cmp"
	"context"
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
// Under Attach an attachedCall does the bookkeeping, and the release funcs do nothing. Without it
// there is no Call, since the SDK does not say which call an attempt belongs to.

// IsErrorRetryable reports whether err is of a class other than [Fatal].
func (r *Standard) IsErrorRetryable(err error) bool {
	res := r.opts.examine(err)
	return res.class() != Fatal
}

// GetInitialToken returns the func that settles an attempt, given its error.
func (r *Standard) GetInitialToken() func(error) error {
	if release := r.sdkRelease.Load(); release != nil {
		return *release
	}
	release := func(err error) error { // kept, so that an attempt needs no allocation
		r.settleAttempt(nil, err)
		return nil
	}
	r.sdkRelease.Store(&release)
	return release
}

// GetAttemptToken is GetInitialToken with a context. Under Adaptive it waits for the
// attempt's turn, and returns an [*Error] if it gets no turn. It fails for no other reason.
func (r *Standard) GetAttemptToken(ctx context.Context) (func(error) error, error) {
	if call := r.attachedCall(ctx); call != nil {
		call.adopt(r)
		return releaseNothing, nil
	}
	if !r.pacer.Active() && r.opts.Observe == nil {
		return r.GetInitialToken(), nil
	}
	turn := new(pace.Call)
	if err := r.pacer.Wait(ctx, turn, pace.FirstAttempt, r.opts.MaxHint); err != nil {
		why := noTurn(ctx, err)
		r.observe(ctx, Event{Outcome: Abandoned, Reason: why.reason, Unsent: true})
		return nil, r.opts.newError(why, new(result), 0)
	}
	return func(err error) error {
		r.settleAttempt(turn, err)
		if err == nil {
			r.observe(ctx, Event{Outcome: Succeeded})
		}
		return nil
	}, nil
}

func releaseNothing(error) error { return nil }

// settleAttempt deposits for a first attempt's success, and not for a retry's. The SDK does not
// say which it was, but it releases a retry's tokens just before, and r.refunded counts those
// releases. Concurrent calls may take each other's counts; the sum is the same.
//
// No failure deposits here, not even a 404: the client may yet retry it by a rule of its own.
// turn is nil if the attempt did not ask for one.
func (r *Standard) settleAttempt(turn *pace.Call, err error) {
	isNewsToPacer := err != nil || r.pacer.Active()
	if r.opts.Adaptive && isNewsToPacer {
		res := r.opts.examine(err)
		r.tellPacer(cmp.Or(turn, new(pace.Call)), &res)
	}
	if err != nil {
		return
	}
	for n := r.refunded.Load(); n > 0; n = r.refunded.Load() {
		if r.refunded.CompareAndSwap(n, n-1) {
			return
		}
	}
	r.settleFirstSuccess(r.gate.Begin()) // the SDK does not say when the attempt began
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

	res := r.opts.examine(opErr)
	clientsRule := res.class() == Fatal // such as clock skew, or an error code that the client adds
	res.makeRetryable()
	release, cost, why := r.payWithoutCall(ctx, &res)
	e := Event{Err: opErr, Class: res.class(), Cost: cost, Outcome: Retrying, Delay: res.Hint}
	if why == nil {
		r.observe(ctx, e)
		return r.settleRetry(ctx, release, clientsRule), nil
	}
	e.Outcome, e.Reason, e.Delay = Stopped, why.reason, 0
	r.observe(ctx, e)
	if gaveUp(&res, 0, why.reason) {
		tellWatchers(ctx)
	}
	final := r.opts.newError(why, &res, 0)
	final.omitLast = true
	return nil, final
}

// payWithoutCall is decide and payEarly, as far as they apply without Attach.
func (r *Standard) payWithoutCall(ctx context.Context, res *result) (release func() error, cost uint, why *stop) {
	left := pause.NoDeadline // pause.Left would read the clock even without a deadline
	if deadline, ok := ctx.Deadline(); ok {
		left = time.Until(deadline)
	}
	if why := r.opts.objection(res, left); why != nil || res.retriesFree() {
		return nil, 0, why
	}
	cost = r.opts.price(res)
	release, err := r.opts.RateLimiter.GetToken(ctx, cost)
	if err != nil {
		return nil, cost, refusal(ctx, err)
	}
	return release, cost, nil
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
		} else if clientsRule || r.forfeits(ctx, err) {
			return nil
		}
		if release != nil {
			_ = release()
		}
		return nil
	}
}

// forfeits reports whether a retry under ctx that has failed with err loses its tokens.
func (r *Standard) forfeits(ctx context.Context, err error) bool {
	res := r.opts.examine(err)
	return ctx.Err() != nil || res.health() == unhealthy
}

// RetryDelay returns the wait after the given attempt, counted from 1. It never
// fails: the SDK has paid by now, and would keep the tokens and lose opErr.
func (r *Standard) RetryDelay(attempt int, opErr error) (time.Duration, error) {
	if decided, ok := r.takeDelay(opErr); ok {
		return decided, nil
	}
	res := r.opts.examine(opErr)
	backoff, _ := r.opts.backoff(attempt, &res, pause.NoDeadline)
	return max(backoff, spreadHint(min(res.Hint, r.opts.MaxHint), pause.NoDeadline)), nil
}
