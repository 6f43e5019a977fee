// Package pace spaces out the attempts at a dependency, at the rate that its throttles show it
// to accept. A [rule] finds the rate, and a [Pacer] makes calls wait for it.
package pace

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
)

// catchUp is how far back unused turns are still given. Timers can be a millisecond coarse,
// so at high rates each must give all the turns that have come due since the one before.
const catchUp = 2 * time.Millisecond

// A Call is what a [Pacer] remembers of one call. The zero value is a new call.
type Call struct {
	attempt uint64 // the rule's number for the attempt under way; 0 if that was not paced

	throttles      int     // of paced attempts
	lowered        float64 // what they took off the rate's logarithm
	acceptedBefore uint64  // the rule's count at the last of them
	singledOut     bool

	since        time.Time     // its first throttle
	queued       time.Duration // its waits since then, in a line that moved
	closedBefore time.Duration // the rule's closedFor at that time
}

// A Pacer gives out turns to send. It does nothing until it hears of a throttle, and lets go
// when they have stopped. Meanwhile each method costs one atomic load. It has a timer only
// while calls wait. The zero value is ready to use, and it is safe for concurrent use.
type Pacer struct {
	active atomic.Bool // written under mu; nobody waits unless it is set

	mu   sync.Mutex
	rule rule
	last time.Time // when the latest turn was due

	retries, firsts line

	// Calls that were throttled twice wait here for an attempt to finish, before they join
	// retries. Under a limit on concurrency, that is the only moment at which there is room.
	standby line

	timer   *time.Timer
	timerAt time.Time
}

type (
	line   = queue.Queue[place]
	waiter = *queue.Waiter[place]
)

type place struct {
	line     *line
	stoodBy  bool
	attempt  uint64 // set with the turn
	accepted uint64 // the rule's count on joining, and with the turn the number since then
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
		return 1 / p.rule.gap(p.last).Seconds()
	}
	return p.rule.rate
}

// Wait returns nil when it is the turn of c's next attempt. Calls go in order of arrival, with
// retries first. If the turn would leave no time before ctx's deadline, Wait fails at once with
// an error that matches [context.DeadlineExceeded]. Otherwise its error is that of ctx.
func (p *Pacer) Wait(ctx context.Context, c *Call, isRetry bool) error {
	c.attempt = 0
	if !p.Active() {
		return nil
	}
	began := time.Now()
	w, patience, err := p.join(c, isRetry, pause.Left(ctx, began))
	if w == nil {
		return err
	}
	if patience > 0 {
		timer := time.AfterFunc(patience, func() { p.endStandby(w) })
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
	c.attempt = w.Value.attempt
	if w.Value.accepted > 0 && !c.since.IsZero() {
		c.queued += time.Since(began)
	}
	return nil
}

// join puts c in a line, unless it may go at once or would be late. patience is how long it stands by.
func (p *Pacer) join(c *Call, isRetry bool, left time.Duration) (w waiter, patience time.Duration, err error) {
	now := p.lock()
	defer p.unlock(now)
	idle := p.waiting() == 0
	if !p.Active() || idle && p.standby.Len() == 0 && p.rule.needless(now) {
		p.active.Store(false)
		return nil, 0, nil
	}

	in, ahead := &p.firsts, p.waiting()
	if isRetry {
		in, ahead = &p.retries, p.retries.Len()
	}
	// The quarter is for retries that will push in, and for the rate's ups and downs.
	wait := max(p.due().Sub(now), 0) + time.Duration(ahead)*p.rule.openGap()
	trip := p.rule.roundTrip()
	switch {
	case wait > 0 && wait+wait/4+trip >= left:
		return nil, 0, fmt.Errorf("no time to wait %v for a turn at %.3g attempts a second: %w", wait, p.rule.rate, context.DeadlineExceeded)
	case c.throttles >= 2 && trip > 0 && wait+2*trip < left/2:
		in, patience = &p.standby, 2*trip
	case idle && wait == 0:
		c.attempt = p.takeTurn(now)
		return nil, 0, nil
	}
	return in.Join(place{line: in, stoodBy: patience > 0, accepted: p.rule.accepted}), patience, nil
}

// Accepted reports that c's attempt was sent, and ended in anything but a throttle.
func (p *Pacer) Accepted(c *Call) {
	if !p.Active() {
		return
	}
	now := p.lock()
	defer p.unlock(now)
	p.rule.accept(c)
	if w := p.standby.First(); w != nil {
		p.promote(w)
	}
}

// ThrottledFor returns the time since c was first throttled. It leaves out waiting in a line that
// moved, and closures that have ended: those say nothing against the call, and can be long.
func (p *Pacer) ThrottledFor(c *Call) time.Duration {
	if c.since.IsZero() {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return max(time.Since(c.since)-c.queued-(p.rule.closedFor-c.closedBefore), 0)
}

// Throttled reports that c's attempt was throttled. A hint above 0 is the wait that the server asked for.
func (p *Pacer) Throttled(c *Call, hint time.Duration) {
	now := p.lock()
	defer p.unlock(now)
	if !p.Active() {
		p.rule.start(now)
		p.last = now
		p.active.Store(true)
	}
	p.rule.throttle(now, c, hint)
}

func (p *Pacer) endStandby(w waiter) {
	now := p.lock()
	defer p.unlock(now)
	p.promote(w)
}

// promote moves w to the retries, if it still stands by.
func (p *Pacer) promote(w waiter) {
	if w.Value.line == &p.standby && p.standby.Leave(w) {
		w.Value.line = &p.retries
		p.retries.Rejoin(w)
	}
}

func (p *Pacer) leave(w waiter) {
	now := p.lock()
	defer p.unlock(now)
	w.Value.line.Leave(w)
}

func (p *Pacer) waiting() int { return p.retries.Len() + p.firsts.Len() }

// due returns the time of the next turn.
func (p *Pacer) due() time.Time { return p.last.Add(p.rule.gap(p.last)) }

func (p *Pacer) takeTurn(now time.Time) (attempt uint64) {
	p.last = p.due()
	if oldest := now.Add(-catchUp); p.last.Before(oldest) {
		p.last = oldest
	}
	return p.rule.send(now)
}

// next returns the line whose turn it is. While the dependency is closed, every other probe is
// a first attempt, since the retries may be just the calls that it will never accept.
func (p *Pacer) next() *line {
	probe := p.rule.closed() && p.rule.sent%2 == 0
	if p.retries.Len() == 0 || probe && p.firsts.Len() > 0 {
		return &p.firsts
	}
	return &p.retries
}

// lock returns the time, read under mu so that it never goes back.
func (p *Pacer) lock() time.Time {
	p.mu.Lock()
	return time.Now()
}

// unlock gives the turns that are due, sets the timer for the next one, and releases mu.
func (p *Pacer) unlock(now time.Time) {
	defer p.mu.Unlock()
	for p.waiting() > 0 && !p.due().After(now) {
		in := p.next()
		w := in.First()
		w.Value.attempt = p.takeTurn(now)
		w.Value.accepted = p.rule.accepted - w.Value.accepted
		if w.Value.stoodBy {
			p.last = now // or the caller that has just made room would catch up, and take it back
		}
		in.Serve(w)
	}
	if p.waiting() == 0 {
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
