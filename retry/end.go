package retry

import "github.com/retryquota/retryquota/internal/hold"

// This file has the ways in which a call ends, and the events that tell observers about it.

// stop ends a call whose failure is not retried.
func (c *Call) stop(why *stop) {
	c.end(Stopped, why.reason, c.r.opts.newError(why, &c.last, c.sent))
}

// abandon ends a call whose coming attempt is not sent after all, and refunds that attempt.
// A nil why means that the caller chose so, and gives no error.
func (c *Call) abandon(why *stop) {
	var (
		reason Reason
		final  error
	)
	if why != nil {
		reason, final = why.reason, c.r.opts.newError(why, &c.last, c.sent)
	}
	outcome := Abandoned
	switch {
	case reason == QuotaExceeded:
		outcome = Stopped
	case c.attempt.eventPending(): // to an observer, there never was a retry
		outcome, c.attempt.cost = Stopped, 0
	}
	c.release()
	c.r.gate.End(c.attempt.ticket, false, hold.Void)
	c.end(outcome, reason, final)
}

// release frees all that the call holds: its slot, and the timeout and tokens of an attempt that has
// not been settled. It tells no observer, so loops can defer it in case of a panic.
func (c *Call) release() {
	defer c.slot.Drop() // last, so that the next call finds the tokens
	c.attempt.setTimeout(nil)
	c.attempt.refund()
}

// end is the one place where a call ends.
func (c *Call) end(outcome Outcome, reason Reason, final error) {
	retryWasAnnounced := c.stage == pending && !c.attempt.eventPending()
	c.stage, c.final = over, final
	c.slot.Drop()
	if gaveUp(&c.last, c.sent, reason) {
		tellWatchers(c.ctx)
	}
	if c.r.opts.Observe != nil {
		c.observe(Event{Outcome: outcome, Reason: reason, Unsent: outcome == Abandoned || retryWasAnnounced})
	}
}

// announceRetry reports that the coming retry has been allowed.
func (c *Call) announceRetry() { c.observe(Event{Outcome: Retrying, Delay: c.attempt.delay()}) }

// observe adds to e what the call knows, and reports it.
func (c *Call) observe(e Event) {
	e.Attempt, e.Err, e.Class, e.Cost = c.sent, c.last.err, c.last.class(), c.attempt.cost
	if e.Unsent {
		e.Held = c.attempt.held
	} else {
		e.Held, e.Took = c.last.held, c.last.took
	}
	c.r.observe(c.ctx, e)
}
