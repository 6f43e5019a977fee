package retry

import (
	"errors"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/token"
)

const (
	// The first gap between probes is probeBackoffs times the longest first backoff, and at most
	// maxProbeInterval. If that backoff is below tinyBackoff, MaxHold shrinks in proportion, which
	// keeps a user's test with a tiny backoff fast.
	probeBackoffs    = 4
	maxProbeInterval = 200 * time.Millisecond
	tinyBackoff      = 5 * time.Millisecond

	// witnesses is how many new calls must fail while a call is held, before its retry counts
	// as failed without being sent. A lone caller never sees that many, and nor does a single burst
	// of calls.
	witnesses = 8

	// staleAfter is how long the latest failure is taken as proof that the dependency is down.
	// Without such a limit, calls that have all used up their hold would never find that the
	// dependency is back.
	staleAfter = 2 * maxProbeInterval
)

// holding is what a call remembers of being held.
type holding struct {
	total  time.Duration
	latest time.Duration // of the last retry, until an Event has reported it

	began              bool
	failedCalls, letGo uint64 // the gate's counts when the call was first held
}

func (r *Standard) probeInterval() time.Duration {
	return probeBackoffs * min(r.ceiling(1, Transient), maxProbeInterval/probeBackoffs)
}

// maxHold returns MaxHold, less if the backoff is tiny.
func (r *Standard) maxHold() time.Duration {
	if first := r.ceiling(1, Transient); first < tinyBackoff {
		return r.opts.MaxHold / tinyBackoff * first
	}
	return r.opts.MaxHold
}

// mayHold reports whether holding applies to the coming retry. It does not if the failure came
// from a healthy dependency, or if the user has asked for no waits.
func (c *Call) mayHold() bool {
	return c.r.opts.MaxHold > 0 && c.attempt.backoff > 0 && c.r.probeInterval() > 0 && c.last.health() != healthy
}

// holdLimit returns the longest that a hold which starts now may last.
func (c *Call) holdLimit(now time.Time) time.Duration {
	return min(c.r.maxHold()-c.holding.total, c.r.opts.MaxBackoff, pause.Left(c.ctx, now)/2)
}

// refundIfDown gives back the tokens of a retry that will be held after its backoff. Tokens
// are for retries that are sent, and far more can be held than the quota could pay for.
//
// Once the dependency has been down for longer than MaxHold, the retry keeps its tokens through
// its backoff. Otherwise every new call could borrow the few tokens that trickle in, and be held
// when it should be refused.
func (c *Call) refundIfDown() {
	if !c.mayHold() {
		return
	}
	h, now := c.r.gate.recall(), c.attempt.decidedAt
	if (h.down(now) || h.downIn(now) > 0) && h.streakAge(now) < c.r.opts.MaxHold {
		c.attempt.refund()
	}
}

// mayPayLater reports whether a retry that the quota has just refused can wait out its backoff
// all the same. It can while held retries that were let go are succeeding, since they will soon
// give their tokens back.
func (c *Call) mayPayLater() bool {
	if !c.mayHold() {
		return false
	}
	h := c.r.gate.recall()
	return h.catchingUp(c.attempt.decidedAt)
}

// hold keeps back a retry that is due, for as long as the gate says. Afterwards one of these is
// true: the retry is ready, it must queue for its tokens, it was withheld and the next retry has
// taken its place, or the call is over.
func (c *Call) hold() {
	if c.over {
		return
	}
	// A retry that has queued for its tokens would have to give them back, and queue again.
	if !c.mayHold() || c.attempt.queued {
		c.attempt.ready = true
		return
	}
	w, expired := c.waitAtGate()
	if c.ctx.Err() != nil {
		if w != nil {
			c.r.gate.cancel(w)
		}
		c.abandon(contextEnd(c.ctx))
		return
	}
	switch err := c.pay(token.WithoutQueueing(c.ctx)); {
	case errors.Is(err, token.MustQueue{}):
		c.attempt.mustQueue = true
	case err != nil:
		c.refuse(err)
	case expired && c.stayedDown():
		c.withhold()
	default:
		if w != nil {
			c.r.gate.sent()
		}
		c.attempt.ready = true
	}
}

// waitAtGate returns the place that the retry had in the gate's queue, or nil if it needed none.
// expired says that its hold ran out before its turn came.
func (c *Call) waitAtGate() (w heldRetry, expired bool) {
	began, h := time.Now(), c.r.gate.recall()
	limit := c.holdLimit(began)

	// If all new calls have just begun to fail, wait until it is clear whether the dependency is down.
	doubt := min(h.downIn(began), limit, c.r.probeInterval())
	if doubt > 0 {
		c.attempt.refund()
		_ = pause.For(c.ctx, doubt)
	}
	w = c.r.gate.join(probing{soonest: c.r.probeInterval(), latest: c.r.maxHold() / 10}, c.attempt.paid)
	if w != nil {
		if !c.holding.began {
			c.holding = holding{total: c.holding.total, began: true, failedCalls: h.failedCalls, letGo: h.letGo}
		}
		c.attempt.refund()
		expired = !c.awaitTurn(w, limit-time.Since(began))
	}
	if doubt > 0 || w != nil {
		c.holding.latest = time.Since(began)
		c.holding.total += c.holding.latest
	}
	return w, expired
}

// awaitTurn waits for up to limit. Unless the context ends, w is then out of the gate's queue.
// A retry that has its turn has paid again, unless it must queue for the tokens.
func (c *Call) awaitTurn(w heldRetry, limit time.Duration) (hasTurn bool) {
	began := time.Now()
	patience := drawPatience(pause.Left(c.ctx, began))
	for {
		h, now := c.r.gate.recall(), time.Now()
		left, patienceLeft := limit-now.Sub(began), patience-h.silence(now)
		switch {
		case c.ctx.Err() != nil:
			return false
		case left <= 0:
			return c.r.gate.leave(w)
		case patienceLeft <= 0:
			patience = pause.NoDeadline // if it cannot pay now, it waits like any other
			justServed := c.r.gate.leave(w)
			if justServed {
				<-w.Woken()
			}
		case !pause.Until(c.ctx, w.Woken(), min(left, patienceLeft)):
			continue
		}
		err := c.pay(token.WithoutQueueing(c.ctx))
		if err == nil || errors.Is(err, token.MustQueue{}) || c.ctx.Err() != nil {
			return true
		}
		c.r.gate.rejoin(w)
	}
}

// drawPatience returns how long after the latest failure a held retry goes out of turn. left is
// the time to the call's deadline.
//
// When failures stop and nothing has succeeded yet, the attempts under way may be slow successes.
// A call with a deadline cannot wait to see, or its own success would come too late. The random
// part lets one call go first, as a probe for the others.
func drawPatience(left time.Duration) time.Duration { return left/32 + pause.Jitter(left/32) }

// stayedDown reports whether other calls have shown that the held retry would fail.
func (c *Call) stayedDown() bool {
	h, now := c.r.gate.recall(), time.Now()
	othersFailed := h.failedCalls - c.holding.failedCalls
	// If many more retries were let go than calls have failed, those retries may be slow successes.
	undecided := h.letGo-c.holding.letGo > 2*othersFailed
	return h.down(now) && othersFailed >= witnesses && !undecided && now.Sub(h.failedAt) < staleAfter
}

// withhold counts the retry as failed without sending it: it loses its cost and uses up an
// attempt. An outage therefore drains the quota, as it would without holding, but adds no load.
func (c *Call) withhold() {
	c.attempt.forfeit()
	c.withheld, c.reported = true, false
	c.used++
	c.last.hint = 0 // the hint has been waited out
	c.proceed(ReplaySafe)
}

// pauseAfterRefusal delays the end of a call that the quota has refused, if the dependency
// is down. Callers that loop would otherwise lose all backoff once the quota is empty, and
// send many times the requests that they would without a quota.
func (c *Call) pauseAfterRefusal() {
	if !c.mayHold() {
		return
	}
	h, now := c.r.gate.recall(), time.Now()
	if !h.down(now) {
		return
	}
	// With one backoff, a loop would send as fast as plain retries do, so wait the longer of two.
	left := pause.Left(c.ctx, now)
	first, _ := c.r.backoff(1, &c.last, left)
	second, _ := c.r.backoff(1, &c.last, left)
	_ = pause.For(c.ctx, min(max(first, second), c.holdLimit(now)))
	c.holding.total += time.Since(now)
}
