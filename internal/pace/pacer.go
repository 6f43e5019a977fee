// Package pace spaces out the attempts at a dependency, at the rate that its throttles show it
// to accept. A [rule] finds the rate, and a [Pacer] makes each attempt wait for its turn.
package pace

import (
	"context"
	"errors"
	"fmt"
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

	// For [Pacer.ThrottledFor].
	firstThrottle time.Time
	queued        time.Duration // time in line since firstThrottle, while other calls were accepted
	closedBefore  time.Duration // the rule's closedFor at firstThrottle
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
	if p.rule.closed() {
		return 1 / p.rule.gap(p.lastTurn).Seconds()
	}
	return p.rule.rate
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
//   - One that matches [context.DeadlineExceeded], as soon as it is clear that the turn would
//     leave too little time before ctx's deadline.
//   - [ErrClosed], if the call has waited for twice maxHint and the dependency accepted nothing.
func (p *Pacer) Wait(ctx context.Context, c *Call, kind Kind, maxHint time.Duration) error {
	c.attempt = 0
	if !p.Active() {
		return nil
	}
	began := time.Now()
	w, standby, err := p.join(c, place{kind: kind, joined: began, left: pause.Left(ctx, began), maxHint: maxHint})
	if w == nil {
		return err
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

// join puts c in a line. It returns no waiter if c may go at once, and an error if c would be
// late. If c is to stand by, standby is the longest that it should do so.
func (p *Pacer) join(c *Call, at place) (w waiter, standby time.Duration, err error) {
	now := p.lock()
	defer p.unlock(now)
	idle := p.lines.waiting() == 0
	if !p.Active() || idle && p.lines.standby.Len() == 0 && p.rule.needless(now) {
		p.active.Store(false)
		return nil, 0, nil
	}

	at.acceptedBefore = p.rule.accepted
	wait := max(p.due().Sub(now), 0) + p.rule.timeFor(p.lines.aheadOf(at.kind))
	twoTrips := 2 * p.rule.latency // enough for the attempt, and for one more if that is throttled
	switch {
	case wait > 0 && at.tooLate(wait, twoTrips):
		return nil, 0, p.noTimeFor(wait)
	case at.kind == FreeRetry && p.shouldStandBy(c) && wait+twoTrips < at.left/2:
		return p.lines.standBy(at), twoTrips, nil
	case idle && wait == 0:
		c.attempt, c.sentAt = p.takeTurn(now), now
		return nil, 0, nil
	}
	return p.lines.join(at), 0, nil
}

// shouldStandBy reports whether c's retry should wait for another attempt to finish. It should
// not while the dependency is closed. Standing by leads to the front of the line, so the same
// few calls would be all the probes, and would still be backing off long after the dependency
// has opened.
func (p *Pacer) shouldStandBy(c *Call) bool {
	return c.throttles >= 2 && p.rule.latency > 0 && !p.rule.closed()
}

func (p *Pacer) noTimeFor(wait time.Duration) error {
	return fmt.Errorf("no time for a wait of %v behind other calls, at %.4g attempts a second: %w",
		wait.Round(time.Millisecond), p.rule.rate, context.DeadlineExceeded)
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

// ThrottledFor returns the time since c was first throttled. Two kinds of time are left out,
// because they can be long and are no sign that c will never be accepted: its waits in line
// while other calls were accepted, and each [closure] that has ended.
func (p *Pacer) ThrottledFor(c *Call) time.Duration {
	if c.firstThrottle.IsZero() {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return max(time.Since(c.firstThrottle)-c.queued-(p.rule.closedFor-c.closedBefore), 0)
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
	if waited := now.Sub(at.joined); at.tooLate(waited, p.rule.latency) {
		at.err = p.noTimeFor(waited)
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
		if p.timer != nil {
			p.timer.Stop()
			p.timer = nil
		}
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
