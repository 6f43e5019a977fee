package pace

import (
	"context"
	"fmt"
	"time"
)

// A latency is how long the dependency has lately taken to answer. The zero value knows of no answer.
type latency struct {
	mean, deviation time.Duration
	answers         int // that the means are over
}

func (l *latency) known() bool { return l.answers > 0 }

func (l *latency) note(took time.Duration) {
	l.answers = min(l.answers+1, 16)
	if l.answers > 1 {
		l.deviation += ((took - l.mean).Abs() - l.deviation) / time.Duration(l.answers)
	}
	l.mean += (took - l.mean) / time.Duration(l.answers)
}

// tooLate returns an error if a call that had left until its deadline, and has then waited, no
// longer has time for a slow answer. Under overload every call in the line is that late, so to
// send them would lose them all, and keep the dependency busy too.
//
// The answers were those of other calls, which may be far slower. So a call may always wait for a
// tenth of its time. Until there is an answer, it may wait for half.
func (l *latency) tooLate(waited, left time.Duration) error {
	longest := left / 2
	if l.known() {
		longest = max(left-l.mean-3*l.deviation, left/10)
	}
	if waited < longest {
		return nil
	}
	return fmt.Errorf("no time for an answer after a wait of %v behind other calls: %w",
		waited.Round(time.Millisecond), context.DeadlineExceeded)
}
