package pace

import "time"

const trialTime = 2 * time.Minute

// A trial is a period of trialTime that shows whether a limit on the attempts in flight can help. If most
// attempts time out for that long, as long polls do, no limit can. Trials follow one another.
type trial struct {
	start      time.Time
	score      int  // answers less timeouts, since start
	lastFailed bool // the previous trial showed that no limit helps
}

// review ends the trial if its time is up, and starts the next.
func (t *trial) review(now time.Time, callsWait bool) {
	if now.Sub(t.start) < trialTime {
		return
	}
	// If calls wait while no attempt ends, the attempts that have the slots may never end.
	isStuck := t.score == 0 && callsWait
	*t = trial{start: now, lastFailed: t.score < 0 || isStuck}
}
