package pace

import (
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
)

// newestFirstFactor is for how many times its own wait a call that ran out of time reverses the line.
const newestFirstFactor = 12

// A slotRequest describes one call that waits for a slot.
type slotRequest struct {
	joinedAt time.Time
	timeLeft time.Duration // from joinedAt to the call's deadline

	// The wait ends with a slot, or with err.
	slot Slot
	err  error
}

type slotWaiter = *queue.Waiter[slotRequest]

// A slotLine holds the calls that wait for a slot. The [Limiter]'s mutex guards it.
//
// The line is served in order of arrival, until a call runs out of time in it. The line is then too long: in
// that order, every call would be answered just before its deadline, or after it. Some calls must fail anyway,
// so for a while the newest go first, and are answered quickly.
type slotLine struct {
	queue.Queue[slotRequest]
	newestFirstUntil time.Time
}

// next returns the waiter who gets the next slot. The line must not be empty.
func (l *slotLine) next(now time.Time, mayReverse bool) slotWaiter {
	oldest := l.First()
	if oldest.Value.timeLeft == pause.NoDeadline { // it keeps its place, or it could wait for ever
		return oldest
	}
	if mayReverse && now.Before(l.newestFirstUntil) {
		return l.Last()
	}
	return oldest
}

// noteTooLong notes that a call which joined the line at joinedAt has run out of time in it.
//
// Serving the newest first starves workers that loop, although their line may have been too long only once.
// So order of arrival always gets another chance, and only a call that joins during that chance can end it.
func (l *slotLine) noteTooLong(now, joinedAt time.Time) {
	if joinedAt.After(l.newestFirstUntil) {
		l.newestFirstUntil = now.Add(newestFirstFactor * now.Sub(joinedAt))
	}
}
