package hold

import (
	"math"
	"time"
)

const (
	// Holds are running out if the oldest has less than lastMoment left. The price of a retry
	// then rises by its cost for every heldPerPrice calls that are held.
	lastMoment   = 100 * time.Millisecond
	heldPerPrice = 32

	// After the hold of a last attempt has run out, suspicion rests for this many times MaxHold. A
	// sequential program so spends at most a tenth of its time on calls that were bound to fail.
	suspicionRest = 10
)

// Prohibitive is a [State]'s Price that no quota can pay.
const Prohibitive uint = math.MaxUint

// A State is what a [Gate] knows at one moment. The package comment explains Suspect, Down and Outage.
type State struct {
	Suspect bool          // a last attempt should wait, even if Hold is not set
	Down    bool          // also in an outage, unless a stray success has just ended the run
	Outage  bool          // the trouble has lasted for longer than calls are held
	Age     time.Duration // of the trouble; 0 if there is none

	Hold    bool // any retry should wait: the dependency is down, or others are still in line
	Held    int  // how many wait
	Probing bool // some of them can be probes

	// WaitProvedWrong says that during this trouble, a retry has waited as long
	// as the server asked, and has failed all the same.
	WaitProvedWrong bool

	// Price is how many times its cost a retry pays if it has no turn. It makes an outage
	// drain the quota's savings in a few dozen retries, however busy the client is.
	Price uint
}

// State returns the state for a call that may be held for maxHold.
func (g *Gate) State(maxHold time.Duration) State {
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()

	e := &g.evidence
	age, failing := e.age(now)
	s := State{
		Down:            e.down(now),
		Outage:          failing && age >= maxHold,
		Age:             age,
		Held:            g.held(),
		Probing:         g.retries.Len() > 0,
		WaitProvedWrong: now.Sub(g.waitProvedWrongAt) < age,
		Price:           g.price(now),
	}
	if s.Outage {
		return s
	}

	rested := now.Sub(g.lastAttemptRanOutAt)/suspicionRest > maxHold // multiplying maxHold could overflow
	s.Suspect = e.suspect() && rested

	joinsBacklog := s.Probing && e.backlogWillDrain(maxHold, now)
	s.Hold = s.Down || joinsBacklog
	return s
}

// price returns how many times its cost a retry pays if it has no turn.
func (g *Gate) price(now time.Time) uint {
	oldest := g.retries.First()
	switch {
	case oldest == nil:
		return 1
	case g.swamped:
		return Prohibitive
	case g.evidence.down(now) && oldest.Value.until.Sub(now) < lastMoment:
		return 1 + uint(g.held()/heldPerPrice)
	}
	return 1
}
