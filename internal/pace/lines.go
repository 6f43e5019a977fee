package pace

import (
	"time"

	"github.com/retryquota/retryquota/internal/queue"
)

// A Kind says which line an attempt waits in. Lines are served in the order of these
// constants, and each in order of arrival.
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

// lines holds the calls that wait for a turn. The [Pacer]'s mutex guards it.
type lines struct {
	byKind [FirstAttempt + 1]line

	// A call that was throttled twice stands by here until another attempt finishes, and then
	// goes to the front of its line. Under a limit on concurrency, that is the only moment at
	// which the dependency has room.
	standby line
}

// A line is no alias, since place refers to it, and Go 1.25 cannot compile such a cycle.
type line struct{ queue.Queue[place] }

type waiter = *queue.Waiter[place]

// A place describes one waiting attempt.
type place struct {
	kind           Kind
	joined         time.Time
	left           time.Duration // from joined to the call's deadline
	maxHint        time.Duration
	acceptedBefore uint64 // the rule's count of accepted attempts at joined

	line    *line // the line that the attempt is in
	stoodBy bool

	// How the wait ended: with err, or with a turn for the attempt of that number.
	err            error
	attempt        uint64
	othersAccepted bool // during the wait
}

func (l *lines) join(at place) waiter {
	at.line = &l.byKind[at.kind]
	return at.line.Join(at)
}

func (l *lines) standBy(at place) waiter {
	at.line, at.stoodBy = &l.standby, true
	return at.line.Join(at)
}

// endStandby moves w to the front of its line. It does nothing if w is nil or no longer stands by.
func (l *lines) endStandby(w waiter) {
	if w != nil && w.Value.line == &l.standby && l.standby.Leave(w) {
		w.Value.line = &l.byKind[w.Value.kind]
		w.Value.line.Rejoin(w)
	}
}

// waiting returns how many calls want a turn. Those that stand by do not yet.
func (l *lines) waiting() (n int) {
	for k := range l.byKind {
		n += l.byKind[k].Len()
	}
	return n
}

// next returns the waiter whose turn it is, or nil if none waits. With preferFirst, a first
// attempt goes ahead of the retries.
func (l *lines) next(preferFirst bool) waiter {
	if w := l.byKind[FirstAttempt].First(); w != nil && preferFirst {
		return w
	}
	for k := range l.byKind {
		if w := l.byKind[k].First(); w != nil {
			return w
		}
	}
	return nil
}

// dismissHopeless fails the calls that have waited too long for a dependency that has been closed
// for closedFor. A closed dependency gets one probe a second, so its callers would otherwise
// pile up without bound.
//
// Too long is twice a call's maxHint. Once would be too short for a window of just that length,
// such as the default of a minute, which the probes find open only a little later.
func (l *lines) dismissHopeless(now time.Time, closedFor time.Duration) {
	for k := range l.byKind {
		in := &l.byKind[k]
		for w := in.First(); w != nil; w = in.First() {
			inVain := min(now.Sub(w.Value.joined), closedFor)
			if inVain/2 <= max(w.Value.maxHint, maxProbeGap) {
				break
			}
			w.Value.err = ErrClosed
			in.Serve(w)
		}
	}
}
