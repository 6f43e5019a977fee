package retry

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/queue"
)

const (
	// The dependency is down once downAfterFailures attempts in a row have failed, and
	// downAfterTime has passed since the first of them. The time keeps a burst of quick
	// failures from counting before the slower successes have come back.
	downAfterFailures = 6
	downAfterTime     = 50 * time.Millisecond

	// cautionTime is how long the failure of a retry keeps others from speeding up.
	cautionTime = time.Second
)

// A gate knows whether the dependency is down, and has the queue of the retries that are
// held meanwhile. It gives them turns in order of arrival:
//
//   - A first attempt that succeeds gives one turn. Held retries so come back at the pace
//     of live traffic, and do not swamp a server that has only just started.
//   - A retry that succeeds gives two, unless one has failed within cautionTime. That
//     empties the queue when there is no other traffic.
//   - A timer gives turns in any case, as probes: one at first, and twice as many each
//     time until any attempt fails.
//
// The zero value is a gate for a healthy dependency.
type gate struct {
	// troubled is streak > 0 || held.Len() > 0. It is written under mu, and is all that
	// a success reads while the dependency is healthy.
	troubled atomic.Bool

	mu            sync.Mutex
	failures      uint64 // all so far
	streak        int    // failures since the last success, up to downAfterFailures
	streakBegan   time.Time
	failedAt      time.Time
	retryFailedAt time.Time

	held   queue.Queue[time.Duration] // each with its retryer's probe interval
	probes int                        // the turns that the timer gave last; 0 after a failure
	timer  *time.Timer                // set only while a retry is held
}

// A heldRetry is a place in a gate's queue. It is woken when it has its turn.
type heldRetry = *queue.Waiter[time.Duration]

// succeeded notes an attempt that found the dependency healthy.
func (g *gate) succeeded(isRetry bool) {
	if g.troubled.Load() {
		g.recover(isRetry)
	}
}

func (g *gate) recover(isRetry bool) {
	g.mu.Lock()
	defer g.unlock()
	g.streak = 0
	switch {
	case !isRetry:
		g.giveTurns(1)
	case time.Since(g.retryFailedAt) >= cautionTime:
		g.giveTurns(2)
	}
}

// failed notes an attempt that was Transient or a Throttle.
func (g *gate) failed(isRetry bool) {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	g.failures++
	g.failedAt, g.probes = now, 0
	if g.streak == 0 {
		g.streakBegan = now
	}
	g.streak = min(g.streak+1, downAfterFailures)
	if isRetry {
		g.retryFailedAt = now
	}
}

// A gateState is what a gate knows at one moment.
type gateState struct {
	down     bool
	failures uint64
	failedAt time.Time
}

func (g *gate) state() gateState {
	g.mu.Lock()
	defer g.mu.Unlock()
	return gateState{g.down(), g.failures, g.failedAt}
}

func (g *gate) down() bool {
	return g.streak == downAfterFailures && time.Since(g.streakBegan) >= downAfterTime
}

// join holds a retry if the dependency is down or others are held. Otherwise it returns nil.
func (g *gate) join(probeInterval time.Duration) heldRetry {
	if !g.troubled.Load() {
		return nil
	}
	g.mu.Lock()
	defer g.unlock()
	if g.held.Len() == 0 && !g.down() {
		return nil
	}
	return g.held.Join(probeInterval)
}

// rejoin gives back its place to a retry that could not use its turn.
func (g *gate) rejoin(w heldRetry) {
	g.mu.Lock()
	defer g.unlock()
	g.held.Rejoin(w)
}

// leave takes out a retry whose hold has run out, and reports whether it has just got its turn.
func (g *gate) leave(w heldRetry) (hasTurn bool) {
	g.mu.Lock()
	defer g.unlock()
	return !g.held.Leave(w)
}

// cancel takes out a retry that will not be sent. If it has got its turn, the next one gets that.
func (g *gate) cancel(w heldRetry) {
	g.mu.Lock()
	defer g.unlock()
	if !g.held.Leave(w) {
		g.giveTurns(1)
	}
}

func (g *gate) giveTurns(n int) {
	for range min(n, g.held.Len()) {
		g.held.Serve(g.held.First())
	}
}

// probe runs when the timer fires.
func (g *gate) probe() {
	g.mu.Lock()
	defer g.unlock()
	g.stopTimer() // unlock starts it again
	g.probes = min(max(2*g.probes, 1), g.held.Len())
	g.giveTurns(g.probes)
}

// unlock brings troubled and the timer in line with what changed under mu, and releases it.
func (g *gate) unlock() {
	switch first := g.held.First(); {
	case first == nil:
		g.stopTimer()
		g.probes = 0
	case g.timer == nil:
		g.timer = time.AfterFunc(first.Value, g.probe)
	}
	g.troubled.Store(g.streak > 0 || g.held.Len() > 0)
	g.mu.Unlock()
}

func (g *gate) stopTimer() {
	if g.timer != nil {
		g.timer.Stop()
		g.timer = nil
	}
}
