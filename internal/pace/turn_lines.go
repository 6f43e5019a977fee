package pace

import (
	"time"

	"github.com/retryquota/retryquota/internal/queue"
)

// A Kind says in which line an attempt waits for its turn. The lines are served in the order of these
// constants, and each line in order of arrival.
type Kind int

const (
	// PaidRetry is a retry after a fault. It keeps its tokens from other retries until it is
	// sent, so a wait behind thousands of throttled calls would empty the quota.
	PaidRetry Kind = iota
	// FreeRetry is any other retry, such as one after a throttle.
	FreeRetry
	// FirstAttempt is a new call.
	FirstAttempt
)

// A turnRequest describes one attempt that waits for a turn.
type turnRequest struct {
	kind           Kind
	joinedAt       time.Time
	timeLeft       time.Duration // from joinedAt to the call's deadline
	maxHint        time.Duration // the call's option of that name
	acceptedBefore uint64        // the rule's count of accepted attempts at joinedAt

	line    *turnLine // the line that the attempt is in
	stoodBy bool      // the attempt began its wait on standby

	// The wait ends with err, or with a turn for the attempt of that number.
	err            error
	number         uint64
	othersAccepted bool // the dependency accepted other attempts during the wait
}

type turnWaiter = *queue.Waiter[turnRequest]

// A turnLine is no alias, since turnRequest refers to it, and Go 1.25 cannot compile such a cycle.
type turnLine struct{ queue.Queue[turnRequest] }

// turnLines holds the attempts that wait for a turn. The [Pacer]'s mutex guards it.
type turnLines struct {
	byKind [FirstAttempt + 1]turnLine

	// A dependency that limits concurrency has room only at the moment when an attempt finishes. So a call
	// that was throttled twice stands by here until one does, and then goes to the front of its line.
	standby turnLine
}

// join puts an attempt at the back of the line for its kind.
func (l *turnLines) join(request turnRequest) turnWaiter {
	request.line = &l.byKind[request.kind]
	return request.line.Join(request)
}

// standBy puts an attempt on standby.
func (l *turnLines) standBy(request turnRequest) turnWaiter {
	request.line, request.stoodBy = &l.standby, true
	return request.line.Join(request)
}

// endStandby moves w to the front of the line for its kind. It does nothing if w is nil or no longer stands by.
func (l *turnLines) endStandby(w turnWaiter) {
	if w == nil || w.Value.line != &l.standby {
		return
	}
	if stillWaits := l.standby.Leave(w); stillWaits {
		w.Value.line = &l.byKind[w.Value.kind]
		w.Value.line.Rejoin(w)
	}
}

// ready returns how many attempts could use a turn now. Those on standby cannot.
func (l *turnLines) ready() (n int) {
	for kind := range l.byKind {
		n += l.byKind[kind].Len()
	}
	return n
}

// total returns how many attempts wait, those on standby included.
func (l *turnLines) total() int { return l.ready() + l.standby.Len() }

// next returns the waiter whose turn it is, or nil if none is ready. With preferFirstAttempt, a first
// attempt goes ahead of the retries.
func (l *turnLines) next(preferFirstAttempt bool) turnWaiter {
	if w := l.byKind[FirstAttempt].First(); w != nil && preferFirstAttempt {
		return w
	}
	for kind := range l.byKind {
		if w := l.byKind[kind].First(); w != nil {
			return w
		}
	}
	return nil
}

// failHopeless fails the calls that have waited too long for a dependency which has throttled every attempt
// for throttledFor. Such a dependency gets one probe a second, so its callers would otherwise pile
// up without bound.
//
// Too long is twice a call's maxHint. Once would be too short for a fixed window of just that length, such as
// the default of a minute, since the probes find the next window a little after it has begun.
func (l *turnLines) failHopeless(now time.Time, throttledFor time.Duration) {
	for kind := range l.byKind {
		line := &l.byKind[kind]
		for w := line.First(); w != nil; w = line.First() {
			waitedInVain := min(now.Sub(w.Value.joinedAt), throttledFor)
			patience := max(w.Value.maxHint, maxProbeGap)
			if waitedInVain/2 <= patience { // twice the patience could overflow
				break
			}
			w.Value.err = ErrAlwaysThrottled
			line.Serve(w)
		}
	}
}
