package retry

import (
	"errors"
	"time"

	"github.com/retryquota/retryquota/internal/hold"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/token"
)

// This file is a call's side of holding. Package hold explains the model. It knows how the dependency
// is doing, and keeps the held retries in line. The call knows how long it can afford to wait.

// gateState returns what the gate knows of the dependency.
func (r *Standard) gateState() hold.State { return r.gate.State(r.opts.maxHold()) }

// mayHold reports whether holding applies to the coming attempt at all.
func (c *Call) mayHold() bool {
	switch c.attempt.payment {
	case free: // a first attempt, or a retry at a dependency that is healthy
		return false
	case paidAfterQueueing: // it would have to give its tokens back, and queue for them again
		return false
	}
	return c.attempt.backoff > 0 && c.r.opts.maxHold() > 0
}

// holdLeft returns for how long the call may still be held. Half of the time to its
// deadline is left for the attempt.
func (c *Call) holdLeft() time.Duration {
	return min(c.r.opts.maxHold()-c.held, pause.Left(c.ctx, time.Now())/2)
}

// holdLimit returns the longest that the coming attempt is to be held. If that is not positive, it goes now.
func (c *Call) holdLimit() time.Duration {
	if !c.mayHold() {
		return 0
	}
	o, isSaved, state := &c.r.opts, c.attempt.isSaved, c.r.gateState()
	heldOnSuspicion := isSaved && state.Suspect
	if !state.Hold && !heldOnSuspicion {
		return 0
	}

	limit := c.holdLeft()
	if !state.Hold {
		// By MaxHold after the call's first failure, any restart that it can ride out is over.
		limit = min(limit, o.maxHold()-time.Since(c.firstFailedAt))
	}

	// A quiet client may be one of a fleet, whose backlog it cannot see. If that grew for longer than
	// AttemptTimeout, it would queue at the server until all of it timed out.
	isQuiet := isSaved && !state.Probing
	if isQuiet && o.AttemptTimeout > 0 {
		limit = min(limit, o.AttemptTimeout-c.held)
	}
	return limit
}

// awaitRecovery holds a retry while the dependency is down. A held retry keeps no tokens, since far
// more can be held than the quota could pay for. It pays when the gate gives it a turn.
func (c *Call) awaitRecovery() *stop {
	limit := c.holdLimit()
	if limit <= 0 {
		return nil
	}
	a, o := &c.attempt, &c.r.opts
	a.refund()
	a.payment, a.cost = owedLate, o.price(&c.last)

	began := time.Now()
	tookTurn := c.r.gate.Wait(c.ctx, limit, a.isSaved, func() bool {
		err := a.pay(token.WithoutQueueing(c.ctx), o.RateLimiter, a.cost, paid)
		willQueue := errors.Is(err, token.MustQueue{}) // it leaves the gate unpaid, and payLate queues
		return err == nil || willQueue
	})
	a.held = time.Since(began)
	c.held += a.held

	if !tookTurn && c.ctx.Err() != nil {
		return contextEnd(c.ctx)
	}
	return nil
}

// believesHint reports whether the server has named a wait, after which the outage may well be over.
func (c *Call) believesHint(state hold.State) bool {
	hint := c.attempt.hint
	if hint == 0 {
		return false
	}
	if c.last.class() == Throttle { // its wait is for this one call, and promises nothing of the others
		return true
	}
	if !state.WaitProvedWrong { // it may be counting down to a time that the server knows
		return true
	}
	return state.Age < saturate.AddDuration(c.r.opts.maxHold(), hint)
}

// slowDownLoop waits before a call stops early, while the dependency is down. A caller that loops would
// otherwise lose all backoff just when the dependency needs it. The call keeps its slot meanwhile,
// for the same reason.
func (c *Call) slowDownLoop(wait time.Duration) {
	_ = pause.For(c.ctx, min(wait, c.holdLeft()))
}

// watchesForBacklog reports whether held retries could queue at the server for longer than their
// timeout, so that slow answers must slow their return. Adaptive has its own limit for that.
func (o *StandardOptions) watchesForBacklog() bool {
	if o.AttemptTimeout == 0 || o.Adaptive {
		return false
	}
	return o.AttemptTimeout < o.maxHold()
}

// verdict returns what the attempt that has ended with res shows the gate.
func (c *Call) verdict(res *result) hold.Verdict {
	v, o := res.verdict(), &c.r.opts
	// The queue goes on growing while a slow answer is on its way back, so the alarm must come early.
	// At half of the timeout, it sometimes comes too late to prevent a collapse.
	isSlow := res.took > o.AttemptTimeout/3 && o.watchesForBacklog()
	switch {
	case v == hold.Up && isSlow:
		return hold.Slow
	case v == hold.Failed && c.attempt.hint > 0:
		return hold.FailedAfterWait
	}
	return v
}
