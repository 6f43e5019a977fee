package pace

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

// An End is how an attempt ended.
type End int

const (
	// Unknown says nothing of a queue, as with a 503, a throttle or a cancellation.
	Unknown End = iota
	// Answered is an attempt that the dependency has dealt with, even if only to reject it as bad.
	Answered
	// TimedOut is an attempt that ended at its own timeout, or at the caller's deadline.
	TimedOut
)

// A Limiter gives out slots, under two limits of which each is optional. The fixed limit is a semaphore on
// calls. The adaptive limit is on attempts in flight, and is on only while a [limitRule] sees a queue.
//
// Call [Limiter.Wait] before each attempt, [Limiter.Done] after it, and [Slot.Drop] when the call ends.
// Make a Limiter with [NewLimiter]. It is safe for concurrent use.
type Limiter struct {
	fixedLimit int // 0 for none
	adaptive   bool

	// These are copies of the rule's state, which spare healthy traffic the mutex. They are written under mu.
	ruleIsOn, ruleNeedsAnswers atomic.Bool

	mu        sync.Mutex
	slotsHeld int
	rule      limitRule
	latency   latency // of the attempts that had a slot
	line      slotLine

	// reviewTimer runs while calls wait under the adaptive limit, so that the rule can give up even
	// if no attempt ever ends.
	reviewTimer *time.Timer
}

// noLimits is the Limiter of every retryer that has neither limit, which keeps those small. It never changes.
var noLimits Limiter

// NewLimiter returns a Limiter with that fixed limit, or with none if it is 0. Without adaptive,
// it is a plain semaphore.
func NewLimiter(fixedLimit int, adaptive bool) *Limiter {
	if fixedLimit == 0 && !adaptive {
		return &noLimits
	}
	return &Limiter{fixedLimit: fixedLimit, adaptive: adaptive}
}

// isLimiting reports whether calls need a slot.
func (l *Limiter) isLimiting() bool { return l.fixedLimit > 0 || l.ruleIsOn.Load() }

// Idle reports whether calls need no slot, and l need not hear of their successes.
func (l *Limiter) Idle() bool { return l.fixedLimit == 0 && !l.ruleNeedsAnswers.Load() }

// Status returns the lower of the two limits, or 0 for none, and how many calls wait.
func (l *Limiter) Status() (limit, waiting int) {
	if !l.isLimiting() {
		return 0, 0
	}
	l.update(func() { limit, waiting = l.lowerLimit(), l.line.Len() })
	return limit, waiting
}

// Wait returns a slot for a call's next attempt. kept is the slot that the call still has from its previous
// attempt, or the zero Slot. A call that has kept its slot does not wait.
//
// The error is ctx.Err(), or else matches [context.DeadlineExceeded] and says that the slot came too late.
func (l *Limiter) Wait(ctx context.Context, kept Slot) (Slot, error) {
	if !l.isLimiting() && !kept.Held() {
		return Slot{}, nil
	}
	slot, w := l.takeOrJoin(ctx, kept)
	if w == nil {
		return slot, nil
	}
	select {
	case <-w.Woken():
	case <-ctx.Done():
	}
	return l.finishWait(ctx, w)
}

// takeOrJoin returns a slot if the call can have one at once. Otherwise it returns the call's place in the line.
func (l *Limiter) takeOrJoin(ctx context.Context, kept Slot) (slot Slot, w slotWaiter) {
	l.update(func() {
		// A kept slot is exchanged for a new one, which has the new attempt's number and time.
		hadSlot := l.free(kept)
		hasRoom := l.line.Len() == 0 && !l.isFull()
		if hadSlot || hasRoom {
			slot = l.take()
			return
		}
		now := time.Now()
		w = l.line.Join(slotRequest{joinedAt: now, timeLeft: pause.Left(ctx, now)})
	})
	return slot, w
}

// finishWait returns the result of w's wait, once w has been served or ctx has ended.
func (l *Limiter) finishWait(ctx context.Context, w slotWaiter) (slot Slot, err error) {
	l.update(func() {
		slot, err = w.Value.slot, w.Value.err
		if ctx.Err() != nil {
			l.line.Leave(w)
			l.free(slot) // w may have been served at the same moment
			slot, err = Slot{}, ctx.Err()
		}
		if l.adaptive && errors.Is(err, context.DeadlineExceeded) {
			l.line.noteTooLong(time.Now(), w.Value.joinedAt)
		}
	})
	return slot, err
}

// TryPlain returns a slot if l is a plain semaphore that has room, and otherwise the zero Slot.
// A plain semaphore learns nothing from how an attempt ends, so the caller need not call [Limiter.Done].
func (l *Limiter) TryPlain() Slot {
	if l.adaptive || l.fixedLimit == 0 {
		return Slot{}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.isFull() { // it is full whenever calls wait, so this cannot overtake them
		return Slot{}
	}
	return l.take()
}

// Done reports how the attempt with slot s ended. s is the zero Slot if the attempt needed none. deadline is
// that of the call, if that ended the attempt, and otherwise zero. The call keeps s until it drops it.
//
// queued says that the attempt timed out in a queue which the adaptive limit can cure. The limit then
// restrains the retry, so the quota need not.
func (l *Limiter) Done(s *Slot, end End, deadline time.Time) (queued bool) {
	if !l.adaptive {
		end = Unknown
	}
	isNews := end == TimedOut || l.ruleNeedsAnswers.Load()
	if !s.Held() && !isNews {
		return false
	}
	l.update(func() {
		queued = l.learn(s, end, deadline) // first, since the rule must still count the attempt as in flight
		*s = l.keepForRetry(*s)
	})
	return queued
}

// drop frees s.
func (l *Limiter) drop(s Slot) { l.update(func() { l.free(s) }) }

// update runs change under mu. Before that, it lets the rule catch up with the clock. Afterwards, it gives the
// room that there is to the calls that wait, and brings the timer and the atomic flags into line.
func (l *Limiter) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rule.isOn() || l.rule.hasGivenUp() {
		l.rule.review(time.Now(), l.line.Len() > 0)
	}

	change()

	for l.line.Len() > 0 && !l.isFull() {
		l.serveNext(time.Now())
	}
	if l.adaptive {
		l.ruleIsOn.Store(l.rule.isOn())
		l.ruleNeedsAnswers.Store(l.rule.needsAnswers())
		l.setReviewTimer()
	}
}

// The methods below are called with mu held.

func (l *Limiter) lowerLimit() int {
	adaptiveLimit := int(math.Ceil(l.rule.limit))
	switch {
	case adaptiveLimit == 0:
		return l.fixedLimit
	case l.fixedLimit == 0:
		return adaptiveLimit
	}
	return min(adaptiveLimit, l.fixedLimit)
}

func (l *Limiter) isFull() bool {
	atFixedLimit := l.fixedLimit > 0 && l.slotsHeld >= l.fixedLimit
	return atFixedLimit || l.rule.isFull()
}

// take returns a slot for an attempt that is about to be sent.
func (l *Limiter) take() Slot {
	l.slotsHeld++
	s := Slot{limiter: l, number: l.rule.send()}
	if l.adaptive {
		s.sentAt = time.Now()
	}
	return s
}

// free takes s off both counts, and reports whether it was still on them.
func (l *Limiter) free(s Slot) (wasCounted bool) {
	if !s.isCounted() {
		return false
	}
	if s.freed != nil {
		*s.freed = true
	}
	l.slotsHeld--
	l.rule.leave(s.number)
	return true
}

// keepForRetry exchanges the slot of an attempt that has ended for one that counts only against the fixed
// limit. If s has been freed already, the call has lost its place, and gets the zero Slot.
func (l *Limiter) keepForRetry(s Slot) Slot {
	if !l.free(s) {
		return Slot{}
	}
	l.slotsHeld++
	return Slot{limiter: l}
}

// learn tells the rule how the attempt with slot s ended. It returns what [Limiter.Done] does.
func (l *Limiter) learn(s *Slot, end End, deadline time.Time) (queued bool) {
	switch end {
	case TimedOut:
		curable := l.rule.timedOut(time.Now(), s.number, deadline)
		return curable && !s.isOpenStream
	case Answered:
		if !s.Held() || s.isOpenStream { // its latency is unknown, or says nothing of a queue
			l.rule.answered(unnumbered, 0)
			return false
		}
		took := time.Since(s.sentAt)
		l.rule.answered(s.number, took)
		l.latency.note(took)
	}
	return false
}

// serveNext gives a slot to the next call in line. If that call has too little time left, it fails instead.
func (l *Limiter) serveNext(now time.Time) {
	// A limit that has just turned on is still rising, and may yet make room for the oldest calls.
	limitHasSettled := now.Sub(l.rule.turnedOnAt) > quietTime
	w := l.line.next(now, limitHasSettled)
	request := &w.Value
	if l.adaptive {
		request.err = l.latency.tooLate(now.Sub(request.joinedAt), request.timeLeft)
	}
	if request.err == nil {
		request.slot = l.take()
	}
	l.line.Serve(w)
}

func (l *Limiter) setReviewTimer() {
	if l.line.Len() == 0 || !l.rule.isOn() {
		pause.Clear(&l.reviewTimer)
		return
	}
	if l.reviewTimer == nil {
		l.reviewTimer = time.AfterFunc(trialTime, func() {
			l.update(func() { pause.Clear(&l.reviewTimer) }) // update reviews the rule, and sets a new timer
		})
	}
}
