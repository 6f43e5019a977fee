package pace

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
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

// A Limiter limits the calls that are under way to a fixed number. While the dependency queues attempts
// until they time out, it also admits a call only if a [width] has room for its attempt.
//
// Call [Limiter.Wait] before each attempt, [Limiter.Done] after it, and [Slot.Drop] when the call ends.
// It is safe for concurrent use.
type Limiter struct {
	most     int // 0 for no fixed limit
	adaptive bool

	on, listening atomic.Bool // the width's, written under mu

	mu      sync.Mutex
	held    int // slots
	width   width
	latency latency // of the attempts that had a slot

	line             queue.Queue[applicant]
	newestFirstUntil time.Time

	// reminder runs while attempts wait for the width, so that it gives up even if no attempt ever ends.
	reminder *time.Timer
}

// wideOpen limits nothing, and so never changes. Sharing it keeps retryers small.
var wideOpen Limiter

// NewLimiter returns a window with a fixed limit of most, unless that is 0. Without adaptive, it is a
// plain semaphore.
func NewLimiter(most int, adaptive bool) *Limiter {
	if most == 0 && !adaptive {
		return &wideOpen
	}
	return &Limiter{most: most, adaptive: adaptive}
}

// An applicant is an attempt that waits for a slot.
type applicant struct {
	joined time.Time
	left   time.Duration // from joined to the call's deadline

	// How the wait ended.
	slot Slot
	err  error
}

// active reports whether attempts need a slot.
func (w *Limiter) active() bool { return w.most > 0 || w.on.Load() }

// Idle reports whether attempts need no slot, and the window need not hear of their successes.
func (w *Limiter) Idle() bool { return w.most == 0 && !w.listening.Load() }

// Status returns the lower of the two limits, or 0 for none, and how many attempts wait.
func (w *Limiter) Status() (limit, waiting int) {
	if !w.active() {
		return 0, 0
	}
	w.lock()
	defer w.unlock()
	limit = int(math.Ceil(w.width.size))
	if limit == 0 || w.most > 0 && w.most < limit {
		limit = w.most
	}
	return limit, w.line.Len()
}

// Wait returns when there is room for an attempt, which is at once if its call has kept s. Its error
// is ctx.Err(), or else matches [context.DeadlineExceeded] and says that the room came too late.
func (w *Limiter) Wait(ctx context.Context, s Slot) (Slot, error) {
	if !w.active() && !s.Held() {
		return Slot{}, nil
	}
	w.lock()
	defer w.unlock()
	kept := s.Held() && !s.isFreed()
	w.free(s) // in exchange for one with a number
	if kept || w.line.Len() == 0 && !w.full() {
		return w.take(), nil
	}
	now := time.Now()
	me := w.line.Join(applicant{joined: now, left: pause.Left(ctx, now)})
	at := &me.Value
	w.unlock()
	select {
	case <-me.Woken():
	case <-ctx.Done():
	}
	w.lock()
	if err := ctx.Err(); err != nil {
		w.line.Leave(me)
		w.free(at.slot)
		at.slot, at.err = Slot{}, err
	}
	if w.adaptive && errors.Is(at.err, context.DeadlineExceeded) {
		w.ranOutOfTime(at.joined)
	}
	return at.slot, at.err
}

// TryPlain returns a slot if w is a plain semaphore that has room, and otherwise the zero Slot.
// Such a window learns nothing from how the attempt ends, so it is enough to drop the slot.
func (w *Limiter) TryPlain() Slot {
	if w.adaptive || w.most == 0 {
		return Slot{}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.full() { // as it is whenever attempts wait
		return Slot{}
	}
	return w.take()
}

// Done reports how the attempt with slot s ended, and the call's deadline if that ended it. The call
// keeps s, or the line would race into a fault while the call waits to retry. queued says that the
// attempt timed out in a queue that the window can cure, so the quota need not limit its retry.
func (w *Limiter) Done(s *Slot, end End, deadline time.Time) (queued bool) {
	if !w.adaptive {
		end = Unknown
	}
	if !s.Held() && end != TimedOut && !w.listening.Load() {
		return false
	}
	slot := *s
	*s = Slot{}
	w.lock()
	defer w.unlock()
	defer w.free(slot) // afterwards, since the width counts it as in flight
	if slot.Held() && !slot.isFreed() {
		w.held++
		s.window = w // a slot without an attempt
	}
	switch {
	case end == TimedOut:
		return w.width.timedOut(time.Now(), slot.number, deadline) && !slot.outlived
	case end == Answered && slot.Held() && !slot.outlived:
		took := time.Since(slot.sentAt)
		w.width.answered(slot.number, took)
		w.latency.note(took)
	case end == Answered:
		w.width.answered(0, 0)
	}
	return false
}

func (w *Limiter) full() bool { return w.most > 0 && w.held >= w.most || w.width.full() }

func (w *Limiter) take() Slot {
	w.held++
	s := Slot{window: w, number: w.width.send()}
	if w.adaptive {
		s.sentAt = time.Now()
	}
	return s
}

func (w *Limiter) free(s Slot) {
	if s.isFreed() {
		return
	}
	if s.freed != nil {
		*s.freed = true
	}
	if s.Held() {
		w.held--
	}
	if s.number > 0 {
		w.width.inFlight--
	}
}

// lock takes mu, and brings the width up to date.
func (w *Limiter) lock() {
	w.mu.Lock()
	if w.width.on() || w.width.trial.failed {
		w.width.review(time.Now(), w.line.Len() > 0)
	}
}

// unlock gives out the room that there is, and releases mu.
func (w *Limiter) unlock() {
	defer w.mu.Unlock()
	for w.line.Len() > 0 && !w.full() {
		w.serveNext(time.Now())
	}
	if w.adaptive {
		w.on.Store(w.width.on())
		w.listening.Store(w.width.listening())
	}
	if w.line.Len() == 0 || !w.width.on() {
		pause.Clear(&w.reminder)
	} else if w.reminder == nil {
		w.reminder = time.AfterFunc(trialTime, w.remind)
	}
}

func (w *Limiter) remind() {
	w.lock()
	defer w.unlock()
	pause.Clear(&w.reminder) // unlock starts it again
}

// serveNext gives a slot to the waiter whose turn it is. If that has too little time left, it fails instead.
func (w *Limiter) serveNext(now time.Time) {
	next := w.line.First()
	// A call without a deadline always keeps its place, or it could wait for ever. So do all calls
	// while a new window opens, which may yet make room for them.
	if now.Before(w.newestFirstUntil) && next.Value.left != pause.NoDeadline && now.Sub(w.width.onAt) > quietTime {
		next = w.line.Last()
	}
	at := &next.Value
	if w.adaptive {
		at.err = w.latency.tooLate(now.Sub(at.joined), at.left)
	}
	if at.err == nil {
		at.slot = w.take()
	}
	w.line.Serve(next)
}

// ranOutOfTime notes that the line was too long for a call that joined it then. In order of arrival,
// all would now be answered just before their deadlines. Some must fail anyway, so the newest go
// first, for 12 times as long as that call has waited.
//
// That starves workers that loop, for whom the line may have been too long only once. So order of
// arrival then gets another chance, and only a call that joins afterwards can end it.
func (w *Limiter) ranOutOfTime(joined time.Time) {
	if now := time.Now(); joined.After(w.newestFirstUntil) {
		w.newestFirstUntil = now.Add(12 * now.Sub(joined))
	}
}
