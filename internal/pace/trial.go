package pace

import "time"

const trialTime = 2 * time.Minute

// A trial tells whether a limit can help. If most attempts time out for trialTime, as long polls
// do, none can. That verdict stands until a trial in which most are answered.
type trial struct {
	start  time.Time
	score  int // answers less timeouts, since start
	failed bool
}

// review ends the trial if its time is up, and starts the next. One without a score fails if calls
// wait, since the attempts that have the slots may never end.
func (t *trial) review(now time.Time, callsWait bool) {
	if now.Sub(t.start) >= trialTime {
		*t = trial{start: now, failed: t.score < 0 || t.score == 0 && callsWait}
	}
}
