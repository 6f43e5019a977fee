package pace

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/saturate"
)

// catchUp is how long a turn that nobody took stays available. A timer can fire a millisecond
// late, so at high rates it must give all the turns that have come due since it last fired.
const catchUp = 2 * time.Millisecond

// ErrAlwaysThrottled ends the wait of a call that has seen the dependency throttle every probe for too long.
var ErrAlwaysThrottled = errors.New("it has throttled every request for twice MaxHint")

// A Pacer gives out turns to send, at the rate that a [rateRule] finds. It is inactive until it hears of a
// throttle, and again once throttles have stopped. While it is inactive, a call that succeeds costs
// only atomic loads.
//
// Call [Pacer.Wait] before each attempt, and [Pacer.Accepted], [Pacer.Throttled] or
// [Pacer.Failed] after it. The zero value is ready to use, and it is safe for concurrent use.
type Pacer struct {
	active atomic.Bool // written under mu; nobody waits unless it is set

	mu       sync.Mutex
	rule     rateRule
	lines    turnLines
	lastTurn time.Time // when the latest turn was due

	timer   *time.Timer // gives the next turn; nil unless an attempt is ready for one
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
	case p.canStop(time.Now()): // p is still active only because no attempt has come to turn it off
		return 0
	case p.rule.isProbing():
		return 1 / p.rule.gapAfter(p.lastTurn).Seconds()
	}
	return p.rule.rate
}

// Waiting returns the number of attempts that wait for a turn.
func (p *Pacer) Waiting() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lines.total()
}

// Wait returns nil when it is the turn of c's next attempt. Otherwise its error is one of these:
//
//   - ctx.Err().
//   - One that matches [context.DeadlineExceeded], if the turn leaves too little time before
//     ctx's deadline. The turn then goes to the next call.
//   - [ErrAlwaysThrottled], if the call has waited for twice maxHint and the dependency accepted nothing.
func (p *Pacer) Wait(ctx context.Context, c *Call, kind Kind, maxHint time.Duration) error {
	c.number = 0
	if !p.Active() {
		return nil
	}
	began := time.Now()
	w, maxStandby := p.takeOrJoin(c, turnRequest{kind: kind, joinedAt: began, timeLeft: pause.Left(ctx, began), maxHint: maxHint})
	if w == nil {
		return nil
	}
	if maxStandby > 0 {
		timer := time.AfterFunc(maxStandby, func() {
			p.update(func(time.Time) { p.lines.endStandby(w) })
		})
		defer timer.Stop()
	}

	select {
	case <-w.Woken():
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		p.update(func(time.Time) { w.Value.line.Leave(w) })
		return err
	}
	if w.Value.err != nil {
		return w.Value.err
	}

	c.number, c.sentAt = w.Value.number, time.Now()
	if w.Value.othersAccepted && !c.firstThrottledAt.IsZero() {
		c.behindOthers += c.sentAt.Sub(began)
	}
	return nil
}

// takeOrJoin returns no waiter if c may go at once, and otherwise c's place in a line. If that place
// is on standby, maxStandby is the longest that c should stay there.
func (p *Pacer) takeOrJoin(c *Call, request turnRequest) (w turnWaiter, maxStandby time.Duration) {
	p.update(func(now time.Time) {
		if !p.Active() || p.canStop(now) {
			p.active.Store(false)
			return
		}
		request.acceptedBefore = p.rule.accepted
		maxStandby = p.standbyTime(c, &request)
		switch {
		case maxStandby > 0:
			w = p.lines.standBy(request)
		case p.lines.ready() == 0 && p.turnIsDue(now):
			c.number, c.sentAt = p.takeTurn(now), now
		default:
			w = p.lines.join(request)
		}
	})
	return w, maxStandby
}

// Accepted reports that the dependency has dealt with c's attempt, even if only to reject it as bad.
func (p *Pacer) Accepted(c *Call) { p.finished(c, true) }

// Failed reports that c's attempt ended in a way that says nothing about the limit, such as a 503.
func (p *Pacer) Failed(c *Call) { p.finished(c, false) }

// finished tells the rule of an attempt that was not throttled. The attempt leaves room at the dependency,
// which goes to a call on standby.
func (p *Pacer) finished(c *Call, accepted bool) {
	if !p.Active() {
		return
	}
	p.update(func(now time.Time) {
		if accepted {
			p.rule.accept(now, c)
		} else {
			p.rule.fail(now, c)
		}
		p.lines.endStandby(p.lines.standby.First())
	})
}

// Throttled reports that c's attempt was throttled. A hint above 0 is the wait that the server asked for.
func (p *Pacer) Throttled(c *Call, hint time.Duration) {
	p.update(func(now time.Time) {
		if !p.Active() {
			p.rule.start(now)
			p.lastTurn = now
			p.active.Store(true)
		}
		p.rule.throttle(now, c, hint)
		p.lines.failHopeless(now, p.rule.run.length())
	})
}

// Patient reports whether c, which has just been throttled, may yet be accepted. That is assumed for
// maxHint from its first throttle.
//
// Some dependencies accept a call only after a long time, as when a fixed window is used up, or when small calls
// keep taking the share that a large one waits for. So the limit grows with the longest time for which an
// accepted call was throttled.
func (p *Pacer) Patient(c *Call, maxHint time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	extended := saturate.AddDuration(maxHint, times(20, p.rule.longestThrottled))
	limit := min(extended, times(10, maxHint))
	return c.throttledFor(time.Now()) < limit
}

// times returns n × d, or the longest duration if that overflows. d must not be negative.
func times(n uint64, d time.Duration) time.Duration {
	return saturate.Duration(saturate.Mul(n, uint64(d)))
}

// update runs change under mu, and then gives out the turns that are due. It reads the time under mu, so
// that the rule never sees it go back.
func (p *Pacer) update(change func(now time.Time)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	change(now)
	p.giveTurns(now)
}

// The methods below are called with mu held.

// canStop reports whether pacing can end.
func (p *Pacer) canStop(now time.Time) bool { return p.lines.total() == 0 && p.rule.canStop(now) }

// standbyTime returns the longest that c's attempt should stand by until another attempt finishes. It
// returns 0 if the attempt should not stand by.
func (p *Pacer) standbyTime(c *Call, request *turnRequest) time.Duration {
	if request.kind != FreeRetry || c.throttles < 2 {
		return 0
	}
	// Standing by leads to the front of the line, so the same few calls would be all the probes. They would
	// back off ever further, and would still be waiting long after the dependency accepts attempts again.
	if p.rule.isProbing() {
		return 0
	}
	twoRoundTrips := 2 * p.rule.latency.mean // enough for another attempt to finish; 0 if it is unknown
	if twoRoundTrips >= request.timeLeft/2 {
		return 0
	}
	return twoRoundTrips
}

func (p *Pacer) nextTurnAt() time.Time { return p.lastTurn.Add(p.rule.gapAfter(p.lastTurn)) }

func (p *Pacer) turnIsDue(now time.Time) bool { return !p.nextTurnAt().After(now) }

// takeTurn uses up the turn that is due, and returns the attempt's number.
func (p *Pacer) takeTurn(now time.Time) (number uint64) {
	p.lastTurn = p.nextTurnAt()
	if oldest := now.Add(-catchUp); p.lastTurn.Before(oldest) {
		p.lastTurn = oldest
	}
	return p.rule.send(now)
}

// giveTurns gives out the turns that are due, and sets the timer for the next one.
func (p *Pacer) giveTurns(now time.Time) {
	for p.lines.ready() > 0 && p.turnIsDue(now) {
		// Every other probe is a first attempt, because the retries may be just the calls that the
		// dependency will never accept.
		preferFirstAttempt := p.rule.isProbing() && p.rule.lastSent%2 == 0
		p.serve(p.lines.next(preferFirstAttempt), now)
	}
	p.setTimer(now)
}

// serve gives w the turn that is due. If w has too little time left to use it, w fails instead.
func (p *Pacer) serve(w turnWaiter, now time.Time) {
	request := &w.Value
	defer request.line.Serve(w) // last, since it wakes the goroutine that reads request
	request.err = p.rule.latency.tooLate(now.Sub(request.joinedAt), request.timeLeft)
	if request.err != nil {
		return
	}
	request.number = p.takeTurn(now)
	request.othersAccepted = p.rule.accepted > request.acceptedBefore
	if request.stoodBy {
		// The worker whose attempt has just finished is about to call again. If a missed turn were still
		// available, that worker would race w for the room that has just been freed.
		p.lastTurn = now
	}
}

func (p *Pacer) setTimer(now time.Time) {
	if p.lines.ready() == 0 {
		pause.Clear(&p.timer)
		return
	}
	at := p.nextTurnAt()
	if p.timer == nil {
		p.timer = time.AfterFunc(at.Sub(now), func() { p.update(func(time.Time) {}) })
	} else if !at.Equal(p.timerAt) {
		p.timer.Reset(at.Sub(now))
	}
	p.timerAt = at
}
