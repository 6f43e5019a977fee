// Package pace keeps the attempts at a dependency to what it can take.
//
// Throttles set a rate: a [rule] finds it, and a [Pacer] makes each attempt wait for its turn.
// Timeouts set a limit on the attempts in flight: a [width] finds it, and a [Limiter] makes each
// attempt wait for a slot.
package pace

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

// catchUp is how long a turn that nobody took stays available. A timer can fire a millisecond
// late, so at high rates it must give all the turns that have come due since it last fired.
const catchUp = 2 * time.Millisecond

// ErrClosed ends the wait of a call that has seen the dependency throttle every probe for too long.
var ErrClosed = errors.New("it has throttled every request for twice MaxHint")

// A Call is what a [Pacer] remembers of one call. The zero value is a new call.
type Call struct {
	// The attempt that is under way. Its number is 0 if it was not paced.
	attempt uint64
	sentAt  time.Time

	throttles      int     // how many of the call's paced attempts were throttled
	lowered        float64 // how much those throttles took off the rate's logarithm
	acceptedBefore uint64  // the rule's count of accepted attempts at the latest of them
	singledOut     bool    // the call has a limit of its own, so the rule ignores it

	firstThrottle time.Time
	queued        time.Duration // time in line since firstThrottle, while other calls were accepted
}

// throttledFor returns the time since c was first throttled. Its waits in line while other calls
// were accepted are left out: they can be long, and are no sign that c will never be accepted.
func (c *Call) throttledFor(now time.Time) time.Duration {
	if c.firstThrottle.IsZero() {
		return 0
	}
	return now.Sub(c.firstThrottle) - c.queued
}

// A Pacer gives out turns to send. It is inactive until it hears of a throttle, and again once
// throttles have stopped. While it is inactive, a call that succeeds costs only atomic loads.
// It has a timer only while calls wait.
//
// Call [Pacer.Wait] before each attempt, and [Pacer.Accepted], [Pacer.Throttled] or
// [Pacer.Failed] after it. The zero value is ready to use, and it is safe for concurrent use.
type Pacer struct {
	active atomic.Bool // written under mu; nobody waits unless it is set

	mu       sync.Mutex
	rule     rule
	lines    lines
	lastTurn time.Time // when the latest turn was due

	timer   *time.Timer
	timerAt time.Time
}

// Active reports whether attempts are being paced.
func (p *Pacer) Active() bool { return p.active.Load() }

// Rate returns the attempts a second that are let through, or 0 if they are not paced.
func (p *Pacer) Rate() float64 {
	if !p.Active() {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.needless(time.Now()): // only the next attempt turns pacing off
		return 0
	case p.rule.closed():
		return 1 / p.rule.gap(p.lastTurn).Seconds()
	}
	return p.rule.rate
}

// needless reports whether pacing can end. p.mu is held.
func (p *Pacer) needless(now time.Time) bool {
	return p.lines.waiting() == 0 && p.lines.standby.Len() == 0 && p.rule.needless(now)
}

// Waiting returns the number of attempts that wait for a turn.
func (p *Pacer) Waiting() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lines.waiting() + p.lines.standby.Len()
}

// Wait returns nil when it is the turn of c's next attempt. Otherwise its error is one of these:
//
//   - ctx.Err().
//   - One that matches [context.DeadlineExceeded], if the turn leaves too little time before
//     ctx's deadline. The turn then goes to the next call.
//   - [ErrClosed], if the call has waited for twice maxHint and the dependency accepted nothing.
func (p *Pacer) Wait(ctx context.Context, c *Call, kind Kind, maxHint time.Duration) error {
	c.attempt = 0
	if !p.Active() {
		return nil
	}
	began := time.Now()
	w, standby := p.join(c, place{kind: kind, joined: began, left: pause.Left(ctx, began), maxHint: maxHint})
	if w == nil {
		return nil
	}
	if standby > 0 {
		timer := time.AfterFunc(standby, func() { p.endStandby(w) })
		defer timer.Stop()
	}
	select {
	case <-w.Woken():
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		p.leave(w)
		return err
	}
	if w.Value.err != nil {
		return w.Value.err
	}
	c.attempt, c.sentAt = w.Value.attempt, time.Now()
	if w.Value.othersAccepted && !c.firstThrottle.IsZero() {
		c.queued += c.sentAt.Sub(began)
	}
	return nil
}

// join puts c in a line. It returns no waiter if c may go at once. If c is to stand by,
// standby is the longest that it should do so.
func (p *Pacer) join(c *Call, at place) (w waiter, standby time.Duration) {
	now := p.lock()
	defer p.unlock(now)
	if !p.Active() || p.needless(now) {
		p.active.Store(false)
		return nil, 0
	}

	at.acceptedBefore = p.rule.accepted
	twoTrips := 2 * p.rule.latency.mean // enough for another attempt to finish
	switch {
	case at.kind == FreeRetry && p.shouldStandBy(c) && twoTrips < at.left/2:
		return p.lines.standBy(at), twoTrips
	case p.lines.waiting() == 0 && !p.due().After(now):
		c.attempt, c.sentAt = p.takeTurn(now), now
		return nil, 0
	}
	return p.lines.join(at), 0
}

// shouldStandBy reports whether c's retry should wait for another attempt to finish. It should
// not while the dependency is closed. Standing by leads to the front of the line, so the same
// few calls would be all the probes, and would still be backing off long after the dependency
// has opened.
func (p *Pacer) shouldStandBy(c *Call) bool {
	return c.throttles >= 2 && p.rule.latency.mean > 0 && !p.rule.closed()
}

// Accepted reports that the dependency has dealt with c's attempt, even if only to reject it as bad.
func (p *Pacer) Accepted(c *Call) { p.finished(c, true) }

// Failed reports that c's attempt ended in a way that says nothing about the limit, such as a 503.
func (p *Pacer) Failed(c *Call) { p.finished(c, false) }

// finished tells the rule of an attempt that was not throttled, and offers the room that it
// leaves to a call that stands by.
func (p *Pacer) finished(c *Call, accepted bool) {
	if !p.Active() {
		return
	}
	now := p.lock()
	defer p.unlock(now)
	if accepted {
		p.rule.accept(now, c)
	} else {
		p.rule.fail(now, c)
	}
	p.lines.endStandby(p.lines.standby.First())
}

// Throttled reports that c's attempt was throttled. A hint above 0 is the wait that the server asked for.
func (p *Pacer) Throttled(c *Call, hint time.Duration) {
	now := p.lock()
	defer p.unlock(now)
	if !p.Active() {
		p.rule.start(now)
		p.lastTurn = now
		p.active.Store(true)
	}
	p.rule.throttle(now, c, hint)
	p.lines.dismissHopeless(now, p.rule.closure.length())
}

// Patient reports whether c, which has just been throttled, may yet be accepted. That is taken to
// be so for maxHint from its first throttle. It is so for longer if other calls were accepted only
// after a long time, as when a window was used up, or when large calls wait for a share that small
// ones keep taking: 20 times the longest such time more, and 10 times maxHint at most.
func (p *Pacer) Patient(c *Call, maxHint time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	throttledFor := c.throttledFor(time.Now())
	return max(throttledFor-20*p.rule.longestThrottled, throttledFor/10) < maxHint
}

func (p *Pacer) endStandby(w waiter) {
	now := p.lock()
	defer p.unlock(now)
	p.lines.endStandby(w)
}

func (p *Pacer) leave(w waiter) {
	now := p.lock()
	defer p.unlock(now)
	w.Value.line.Leave(w)
}

// due returns the time of the next turn.
func (p *Pacer) due() time.Time { return p.lastTurn.Add(p.rule.gap(p.lastTurn)) }

// takeTurn uses up the turn that is due, and returns the attempt's number.
func (p *Pacer) takeTurn(now time.Time) (attempt uint64) {
	p.lastTurn = p.due()
	if oldest := now.Add(-catchUp); p.lastTurn.Before(oldest) {
		p.lastTurn = oldest
	}
	return p.rule.send(now)
}

// lock takes mu, and returns the time. That is read under mu so that it never goes back.
func (p *Pacer) lock() time.Time {
	p.mu.Lock()
	return time.Now()
}

// unlock gives the turns that are due, sets the timer for the next one, and releases mu.
func (p *Pacer) unlock(now time.Time) {
	defer p.mu.Unlock()
	for p.lines.waiting() > 0 && !p.due().After(now) {
		// While the dependency is closed, every other probe is a first attempt, because the
		// retries may be just the calls that it will never accept.
		preferFirst := p.rule.closed() && p.rule.sent%2 == 0
		p.serve(p.lines.next(preferFirst), now)
	}
	p.setTimer(now)
}

// serve gives w the turn that is due. If w has too little time left to use it, w fails instead.
func (p *Pacer) serve(w waiter, now time.Time) {
	at := &w.Value
	defer at.line.Serve(w)
	if at.err = p.rule.latency.tooLate(now.Sub(at.joined), at.left); at.err != nil {
		return
	}
	at.attempt = p.takeTurn(now)
	at.othersAccepted = p.rule.accepted > at.acceptedBefore
	if at.stoodBy {
		// The worker whose attempt has just finished is about to call again. If a missed turn were still
		// available, that worker would race w for the room that has just been freed.
		p.lastTurn = now
	}
}

func (p *Pacer) setTimer(now time.Time) {
	if p.lines.waiting() == 0 {
		pause.Clear(&p.timer)
		return
	}
	due := p.due()
	if p.timer == nil {
		p.timer = time.AfterFunc(due.Sub(now), func() { p.unlock(p.lock()) })
	} else if !due.Equal(p.timerAt) {
		p.timer.Reset(due.Sub(now))
	}
	p.timerAt = due
}
