package retry

import (
	"errors"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/token"
)

const (
	// Probes go every probeBackoffs times a first backoff's range, and at least every
	// maxProbeInterval. A call is held for at most maxProbesHeld of those intervals. A test
	// that sets the backoff to next to nothing so stays fast.
	probeBackoffs    = 4
	maxProbeInterval = 200 * time.Millisecond
	maxProbesHeld    = 100

	// witnesses is how many attempts of other calls must fail while a call is held, before
	// its retry counts as failed without being sent. A lone caller has none.
	witnesses = 8

	// staleAfter is how long the latest failure is taken as proof. Without such a limit, calls
	// that have all used up their hold would never find that the dependency is back.
	staleAfter = 2 * maxProbeInterval
)

// holding is what a call remembers of being held.
type holding struct {
	total  time.Duration
	latest time.Duration // of the last retry, until an Event has reported it

	began           bool
	failures, letGo uint64 // the gate's counts when the call was first held
	ownFailures     uint64 // the call's own since then
}

func (r *Standard) probeInterval() time.Duration {
	return probeBackoffs * min(r.ceiling(1, Transient), maxProbeInterval/probeBackoffs)
}

// mayHold reports whether holding applies to the coming retry. It does not if the retry
// follows a sign of health, or if the user has asked for no waits.
func (c *Call) mayHold() bool {
	return c.r.opts.MaxHold > 0 && c.attempt.backoff > 0 && c.r.probeInterval() > 0 && c.last.health() != healthy
}

// holdLimit returns how long the call may be held from now on, at one time.
func (c *Call) holdLimit(now time.Time) time.Duration {
	o := &c.r.opts
	inAll := min(o.MaxHold, maxProbesHeld*c.r.probeInterval())
	return min(inAll-c.holding.total, o.MaxBackoff, pause.Left(c.ctx, now)/2)
}

// refundIfDown gives back the tokens of a retry that will be held after its backoff. Tokens
// are for retries that are sent, and far more can be held than the quota could pay for.
//
// Once the dependency has been down for longer than MaxHold, the retry keeps them until it
// is held. Otherwise the few tokens that trickle in would let every new call in for a wait.
func (c *Call) refundIfDown() {
	h, now := c.r.gate.recall(), c.attempt.decidedAt
	if c.mayHold() && (h.down(now) || h.downIn(now) > 0) && now.Sub(h.streakBegan) < c.r.opts.MaxHold {
		c.attempt.refund()
	}
}

// mayPayLater reports whether a retry that the quota has just refused can wait out its backoff
// all the same. It can if the tokens are with retries that were held, which are bringing them back.
func (c *Call) mayPayLater() bool {
	h := c.r.gate.recall()
	return c.mayHold() && h.catchingUp(c.attempt.decidedAt)
}

// hold keeps back a retry that is due, for as long as the gate says. Afterwards the retry
// is ready, or has been replaced by the next one, or the call is over.
func (c *Call) hold() {
	if c.over {
		return
	}
	if !c.mayHold() {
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
	if err := c.payAgain(); err != nil {
		c.refuse(err)
		return
	}
	if expired && c.stayedDown() {
		c.withhold()
		return
	}
	if w != nil {
		c.r.gate.sent()
	}
	c.attempt.ready = true
}

// waitAtGate returns the place that the retry had in the gate's queue, or nil if it needed none.
// expired says that its hold ran out before its turn came.
func (c *Call) waitAtGate() (w heldRetry, expired bool) {
	began, h := time.Now(), c.r.gate.recall()
	limit := c.holdLimit(began)

	// If all new calls have just begun to fail, it will soon be clear why.
	doubt := min(h.downIn(began), limit, c.r.probeInterval())
	if doubt > 0 {
		c.attempt.refund()
		_ = pause.For(c.ctx, doubt)
	}
	w = c.r.gate.join(c.r.probeInterval(), c.attempt.paid)
	if w != nil {
		if !c.holding.began {
			c.holding = holding{total: c.holding.total, began: true, failures: h.failures, letGo: h.letGo}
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

// payAgain pays for a retry that has given its tokens back. It queues if the quota allows that.
func (c *Call) payAgain() error {
	if c.attempt.paid {
		return nil
	}
	err := c.pay(token.WithoutQueueing(c.ctx))
	if errors.Is(err, token.MustQueue{}) {
		c.attempt.queued = true
		return c.pay(c.ctx)
	}
	return err
}

// awaitTurn waits for up to limit. Unless the context ends, w is then out of the gate's queue.
// A retry that has its turn has paid again, unless it must queue for the tokens.
func (c *Call) awaitTurn(w heldRetry, limit time.Duration) (hasTurn bool) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		select {
		case <-c.ctx.Done():
			return false
		case <-timer.C:
			return c.r.gate.leave(w)
		case <-w.Woken():
		}
		err := c.pay(token.WithoutQueueing(c.ctx))
		if err == nil || errors.Is(err, token.MustQueue{}) || c.ctx.Err() != nil {
			return true
		}
		c.r.gate.rejoin(w)
	}
}

// stayedDown reports whether other calls have shown that the held retry would fail.
func (c *Call) stayedDown() bool {
	h, now := c.r.gate.recall(), time.Now()
	othersFailed := h.failures - c.holding.failures - c.holding.ownFailures
	// If most of the retries that were let go have not failed, they may be slow successes.
	undecided := h.letGo-c.holding.letGo > 2*othersFailed
	return h.down(now) && othersFailed >= witnesses && !undecided && now.Sub(h.failedAt) < staleAfter
}

// withhold counts the retry as failed without sending it: it loses its cost and uses up an
// attempt. An outage so drains the quota, as it would without holding, but adds no load.
func (c *Call) withhold() {
	c.attempt.forfeit()
	c.attempt.withheld = true
	c.used++
	c.last.hint = 0 // that has been waited out
	c.proceed(ReplaySafe)
}

// pauseAfterRefusal delays the end of a call that the quota has refused, if the dependency
// is down. Callers that loop would otherwise lose all backoff once the quota is empty, and
// send many times the requests that they would without one.
func (c *Call) pauseAfterRefusal() {
	if !c.mayHold() {
		return
	}
	h, now := c.r.gate.recall(), time.Now()
	if !h.down(now) {
		return
	}
	// With one draw, a loop would send as fast as plain retries do. The longer of two is slower.
	left := pause.Left(c.ctx, now)
	first, _ := c.r.backoff(1, &c.last, left)
	second, _ := c.r.backoff(1, &c.last, left)
	_ = pause.For(c.ctx, min(max(first, second), c.holdLimit(now)))
	c.holding.total += time.Since(now)
}
