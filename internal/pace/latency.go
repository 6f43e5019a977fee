package pace

import (
	"context"
	"fmt"
	"time"
)

// latencySamples is about how many of the latest answers a [latency] reflects.
const latencySamples = 16

// A latency is how long the dependency has lately taken to answer. The zero value knows of no answer.
type latency struct {
	mean, deviation time.Duration // running means
	samples         int           // the answers so far, up to latencySamples
}

func (l *latency) known() bool { return l.samples > 0 }

// note takes in the time that one answer took.
func (l *latency) note(took time.Duration) {
	l.samples = min(l.samples+1, latencySamples)
	if l.samples > 1 {
		l.deviation += ((took - l.mean).Abs() - l.deviation) / time.Duration(l.samples)
	}
	l.mean += (took - l.mean) / time.Duration(l.samples)
}

// tooLate returns an error if a call has waited so long that a slow answer would miss its deadline.
// timeLeft is the time that the call had when it began to wait.
//
// Under overload, every call in the line is that late. To send them would lose them all, and would
// keep the dependency busy too.
func (l *latency) tooLate(waited, timeLeft time.Duration) error {
	if waited < l.longestWait(timeLeft) {
		return nil
	}
	return fmt.Errorf("no time for an answer after a wait of %v behind other calls: %w",
		waited.Round(time.Millisecond), context.DeadlineExceeded)
}

// longestWait returns for how long a call with timeLeft may wait.
func (l *latency) longestWait(timeLeft time.Duration) time.Duration {
	if !l.known() {
		return timeLeft / 2
	}
	slowAnswer := l.mean + 3*l.deviation
	// The answers were those of other calls, which may be far slower than this one. So any call may
	// wait for a tenth of its time.
	return max(timeLeft-slowAnswer, timeLeft/10)
}
