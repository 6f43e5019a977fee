package retry

import (
	"errors"
	"fmt"
	"time"

	"github.com/retryquota/retryquota/internal/hold"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/token"
)

// This file has the ways in which a retry pays the quota. It usually pays as soon as it is decided on, so
// that a refusal comes at once. If it may be held, it pays just before it is sent. Under the quota's
// MaxWait, either payment can become a wait in the quota's queue.

// price returns the cost of a retry after res.
func (o *StandardOptions) price(res *result) uint {
	switch {
	case res.retriesFree():
		return 0
	case res.class() == Throttle:
		return o.ThrottlingRetryCost
	}
	return o.RetryCost
}

// payEarly pays for the retry that has just been decided on, unless that is put off or means queueing.
// It ends the call if the quota refuses.
func (c *Call) payEarly() {
	a, state := &c.attempt, hold.State{Price: 1}
	if c.mayHold() {
		state = c.r.gateState()
	}
	// A retry that waits for the dependency keeps no tokens meanwhile, since the quota could pay for few.
	waitsOutOutage := state.Outage && c.believesHint(state)
	if state.Hold || waitsOutOutage {
		a.payment = owedLate
	}
	if a.payment == free || a.payment == owedLate {
		c.announceRetry()
		return
	}

	err := c.payAtOnce(state.Price)
	switch {
	case err == nil:
		c.announceRetry()
	case errors.Is(err, token.MustQueue{}):
		// awaitTokens queues, once the caller has freed what the failed attempt holds.
	default:
		why := refusal(c.ctx, err)
		if state.Outage {
			c.slowDownLoop(a.backoff)
		}
		c.abandon(why)
	}
}

// awaitTokens pays for a retry for which payEarly would have had to queue.
func (c *Call) awaitTokens() *stop {
	if c.attempt.payment != owed {
		return nil
	}
	if why := c.queueForTokens(); why != nil {
		return why
	}
	c.announceRetry()
	if delay := c.attempt.delay(); pause.Outlasts(c.ctx, delay) {
		return noTimeFor(delay)
	}
	return nil
}

// payLate pays for a retry that has put that off, and has had no turn at the gate in which to pay.
func (c *Call) payLate() *stop {
	if c.attempt.payment != owedLate {
		return nil
	}
	err := c.payAtOnce(c.r.gateState().Price)
	if err == nil {
		return nil
	}
	if !errors.Is(err, token.MustQueue{}) {
		return refusal(c.ctx, err)
	}
	if why := c.queueForTokens(); why != nil {
		return why
	}
	return c.awaitBackoff() // what queueForTokens has left of it
}

// payAtOnce pays a multiple of the coming retry's cost, unless that means queueing. A retry that
// has to queue does so at its plain cost, since the queue spares the server.
func (c *Call) payAtOnce(multiple uint) error {
	a := &c.attempt
	plainCost := a.cost
	cost := saturate.Uint(saturate.Mul(uint64(plainCost), uint64(multiple)))
	err := a.pay(token.WithoutQueueing(c.ctx), c.r.opts.RateLimiter, cost, paid)
	refused := err != nil && !errors.Is(err, token.MustQueue{})

	switch {
	case multiple == hold.Prohibitive:
		a.cost = plainCost // that price is no number for an event or an error
		if refused {
			return swampedError{err}
		}
	case multiple > 1 && refused:
		a.cost = cost
		return fmt.Errorf("%w: %d times the usual price, since many calls have waited in vain for the dependency", err, multiple)
	}
	return err
}

// A swampedError is a quota's refusal to pay [hold.Prohibitive].
type swampedError struct{ refusal error }

func (swampedError) Error() string {
	return "retry quota exceeded: the dependency is back, but its backlog leaves no room for this retry"
}

func (e swampedError) Unwrap() error { return e.refusal }

// queueForTokens waits in the quota's queue, and takes that time off the attempt's delay.
func (c *Call) queueForTokens() *stop {
	a, o := &c.attempt, &c.r.opts
	if err := a.pay(c.ctx, o.RateLimiter, a.cost, paidAfterQueueing); err != nil {
		return refusal(c.ctx, err)
	}
	waited := time.Since(a.decidedAt)
	a.decidedAt, a.sdkHasSlept = a.decidedAt.Add(waited), false
	a.backoff = o.afterQueueing(a.backoff, waited, c.used, c.last.class())
	a.hint = max(a.hint-waited, 0) // a hint runs from the response
	return nil
}
