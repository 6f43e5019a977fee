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

// A Window limits the attempts in flight: to a fixed number, and beneath that to a [width] while
// the dependency queues them until they time out.
//
// Call [Window.Wait] before each attempt, and [Window.Done] after it. It is safe for concurrent use.
type Window struct {
	most     int // 0 for no fixed limit
	adaptive bool

	on, listening atomic.Bool // the width's, written under mu
	braked        atomic.Bool // written under mu

	mu      sync.Mutex
	held    int // slots
	width   width
	latency latency // of the attempts that had a slot

	paidRetries, others queue.Queue[applicant] // served in that order; see [PaidRetry]
	newestFirstUntil    time.Time

	// reminder runs while attempts wait for the width, so that it gives up even if no attempt ever ends.
	reminder *time.Timer

	brakeTimer *time.Timer // runs while attempts wait under the brake
}

// wideOpen limits nothing, and so never changes. Sharing it keeps retryers small.
var wideOpen Window

// NewWindow returns a window with a fixed limit of most, unless that is 0. Without adaptive, it is a
// plain semaphore.
func NewWindow(most int, adaptive bool) *Window {
	if most == 0 && !adaptive {
		return &wideOpen
	}
	return &Window{most: most, adaptive: adaptive}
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
func (w *Window) active() bool { return w.most > 0 || w.on.Load() }

// Idle reports whether attempts need no slot, and the window need not hear of their successes.
func (w *Window) Idle() bool { return w.most == 0 && !w.listening.Load() }

// Status returns the most attempts that may be in flight, or 0 for no limit, and how many wait.
func (w *Window) Status() (limit, waiting int) {
	if !w.active() {
		return 0, 0
	}
	w.lock()
	defer w.unlock()
	limit = int(math.Ceil(w.width.size))
	if limit == 0 || w.most > 0 && w.most < limit {
		limit = w.most
	}
	return limit, w.waiting()
}

// Wait returns when there is room for an attempt. Its error is ctx.Err(), or else matches
// [context.DeadlineExceeded] and says that the room came too late.
func (w *Window) Wait(ctx context.Context, kind Kind) (Slot, error) {
	if !w.active() {
		return Slot{}, nil
	}
	w.lock()
	defer w.unlock()
	if w.due() == 0 && !w.full() {
		return w.take(), nil
	}
	line, now := &w.others, time.Now()
	if kind == PaidRetry {
		line = &w.paidRetries
	}
	me := line.Join(applicant{joined: now, left: pause.Left(ctx, now)})
	at := &me.Value
	w.unlock()
	select {
	case <-me.Woken():
	case <-ctx.Done():
	}
	w.lock()
	if err := ctx.Err(); err != nil {
		line.Leave(me)
		w.free(at.slot)
		at.slot, at.err = Slot{}, err
	}
	if w.adaptive && errors.Is(at.err, context.DeadlineExceeded) {
		w.ranOutOfTime(at.joined)
	}
	return at.slot, at.err
}

// TryPlain returns a slot if w is a plain semaphore that has room and no brake on, and otherwise the zero
// Slot. Such a window learns nothing from how the attempt ends, so it is enough to drop the slot.
func (w *Window) TryPlain() Slot {
	if w.adaptive || w.most == 0 || w.Braked() {
		return Slot{}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.full() { // as it is whenever attempts wait
		return Slot{}
	}
	return w.take()
}

// Done reports how the attempt with slot s ended, and frees and clears s. queued says that the
// attempt timed out in a queue that the window can cure, so the quota need not limit its retry.
func (w *Window) Done(s *Slot, end End) (queued bool) {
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
	switch {
	case end == TimedOut:
		return w.width.timedOut(time.Now(), slot.number, time.Since(slot.sentAt)) && !slot.outlived
	case end == Answered && slot.Held() && !slot.outlived:
		took := time.Since(slot.sentAt)
		w.width.answered(slot.number, took)
		w.latency.note(took)
	case end == Answered:
		w.width.answered(0, 0)
	}
	return false
}

func (w *Window) waiting() int { return w.paidRetries.Len() + w.others.Len() }

func (w *Window) full() bool { return w.most > 0 && w.held >= w.most || w.width.full() }

func (w *Window) take() Slot {
	w.held++
	s := Slot{window: w, number: w.width.send()}
	if w.adaptive {
		s.sentAt = time.Now()
	}
	return s
}

func (w *Window) free(s Slot) {
	if s.freed != nil {
		if *s.freed {
			return
		}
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
func (w *Window) lock() {
	w.mu.Lock()
	if w.width.on() || w.width.trial.failed {
		w.width.review(time.Now(), w.waiting() > 0)
	}
}

// unlock gives out the room that there is, and releases mu.
func (w *Window) unlock() {
	defer w.mu.Unlock()
	for w.due() > 0 && !w.full() {
		w.serveNext(time.Now())
	}
	if w.adaptive {
		w.on.Store(w.width.on())
		w.listening.Store(w.width.listening())
	}
	if w.waiting() == 0 || !w.width.on() {
		pause.Clear(&w.reminder)
	} else if w.reminder == nil {
		w.reminder = time.AfterFunc(trialTime, w.remind)
	}
	if w.waiting() == 0 || !w.Braked() {
		pause.Clear(&w.brakeTimer)
	} else if w.brakeTimer == nil {
		w.brakeTimer = time.AfterFunc(brakeGap, w.letOneGo)
	}
}

func (w *Window) remind() {
	w.lock()
	defer w.unlock()
	pause.Clear(&w.reminder) // unlock starts it again
}

// serveNext gives a slot to the waiter whose turn it is. If that has too little time left, it fails instead.
func (w *Window) serveNext(now time.Time) {
	line, next := &w.paidRetries, w.paidRetries.First()
	if next == nil {
		line, next = &w.others, w.others.First()
		// A call without a deadline always keeps its place, or it could wait for ever. So do all calls
		// while a new window opens, which may yet make room for them.
		if now.Before(w.newestFirstUntil) && next.Value.left != pause.NoDeadline && now.Sub(w.width.onAt) > quietTime {
			next = line.Last()
		}
	}
	at := &next.Value
	if w.adaptive {
		at.err = w.latency.tooLate(now.Sub(at.joined), at.left)
	}
	if at.err == nil {
		at.slot = w.take()
	}
	line.Serve(next)
}

// ranOutOfTime notes that the line was too long for a call that joined it then. In order of arrival,
// all would now be answered just before their deadlines. Some must fail anyway, so the newest go
// first, for 12 times as long as that call has waited.
//
// That starves workers that loop, for whom the line may have been too long only once. So order of
// arrival then gets another chance, and only a call that joins afterwards can end it.
func (w *Window) ranOutOfTime(joined time.Time) {
	if now := time.Now(); joined.After(w.newestFirstUntil) {
		w.newestFirstUntil = now.Add(12 * now.Sub(joined))
	}
}
