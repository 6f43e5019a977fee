package retry

import (
	"context"
	"errors"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/token"
)

// A health is what the end of an attempt says about the dependency.
type health int

const (
	healthy   health = iota // a first attempt deposits, and a retry is refunded
	unknown                 // a retry is refunded
	unhealthy               // a retry loses its cost
)

func (f *failure) health() health {
	switch {
	case f.err == nil, f.progress, f.waived, f.class == Conflict:
		return healthy
	case f.class != Fatal, f.gaveUp:
		return unhealthy
	case f.healthy():
		return healthy
	}
	return unknown
}

// price returns the cost of a retry after f.
func (r *Standard) price(f *failure) uint {
	switch {
	case f.health() == healthy:
		return 0
	case f.class == Throttle:
		return r.opts.ThrottlingRetryCost
	}
	return r.opts.RetryCost
}

// firstAttemptSucceeded is all the bookkeeping of a call that succeeds at once.
func (r *Standard) firstAttemptSucceeded(t ticket) {
	r.deposit()
	r.gate.succeeded(t, false)
}

func (r *Standard) deposit() {
	_ = r.opts.RateLimiter.AddTokens(r.opts.NoRetryIncrement)
}

// settle tells the quota, the gate and the pacer how the attempt that was just recorded ended.
func (c *Call) settle() {
	c.tellPacer()
	a, isRetry := &c.attempt, !c.isFirstAttempt()
	switch h := c.last.health(); {
	case c.last.waived:
		a.refund()
	case h == healthy && !a.local:
		a.refund()
		// A retry that queued for tokens deposits too. When all callers are in that queue, no first
		// attempt deposits, and the queue would move only as fast as the trickle.
		if (!isRetry || a.queued) && !c.deposited {
			c.deposited = true
			c.r.deposit()
		}
		c.r.gate.succeeded(a.ticket, isRetry)
	case h != unhealthy && !c.cutShort:
		a.refund()
		// An unknown error earns nothing, but is no sign of an outage. A poller may see little but
		// redis.Nil.
		if !a.local {
			c.r.gate.succeeded(a.ticket, isRetry)
		}
	default:
		a.forfeit()
		if c.last.class.retryable() {
			c.r.gate.failed(a.ticket, isRetry)
		}
	}
}

// pay takes the coming retry's tokens from the quota, unless the retry has paid already.
func (c *Call) pay(ctx context.Context) error {
	if c.attempt.paid || c.last.health() == healthy { // a free retry needs nothing from the quota
		return nil
	}
	release, err := c.r.opts.RateLimiter.GetToken(ctx, c.attempt.cost)
	if err == nil {
		c.attempt.paid, c.attempt.release = true, release
	}
	return err
}

// buy pays for the retry that has just been decided on, unless it would have to queue.
func (c *Call) buy() {
	switch err := c.pay(token.WithoutQueueing(c.ctx)); {
	case err == nil:
		c.observe(Retrying, 0, c.sleepFor(c.attempt.delay()))
		c.refundIfDown()
	case errors.Is(err, token.MustQueue{}):
		c.attempt.mustQueue = true
	case c.mayPayLater():
		c.observe(Retrying, 0, c.sleepFor(c.attempt.delay()))
	default:
		c.refuse(err)
	}
}

// queueForTokens pays for a retry that could not pay at once.
func (c *Call) queueForTokens() {
	a := &c.attempt
	if !a.mustQueue {
		return
	}
	a.mustQueue, a.queued = false, true
	if err := c.pay(c.ctx); err != nil {
		c.refuse(err)
		return
	}
	now := time.Now()
	queued := now.Sub(a.decidedAt)
	a.backoff = c.r.afterQueueing(a.backoff, queued, c.used, c.last.class)
	a.hint = max(a.hint-queued, 0) // a hint runs from the response
	a.decidedAt = now
	wait := c.sleepFor(a.delay())
	if wait >= pause.Left(c.ctx, now) {
		c.abandon(Deadline, noTimeFor(wait))
		return
	}
	if !c.reported { // a retry that queues after a hold was announced before that
		c.observe(Retrying, 0, wait)
	}
}

// refuse ends a call whose retry the quota has refused with err.
func (c *Call) refuse(err error) {
	if c.ctx.Err() != nil {
		c.abandon(contextEnd(c.ctx))
		return
	}
	c.stop(QuotaExceeded, err)
	c.pauseAfterRefusal()
}
