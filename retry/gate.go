package retry

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/queue"
)

// A gate has the queue of the retries that are held while the dependency is down. It gives
// them turns in order of arrival:
//
//   - A first attempt that succeeds gives one turn. Held retries so come back at the pace
//     of live traffic, and do not swamp a server that has only just started.
//   - A retry that succeeds gives two, which empties the queue when there is no such traffic.
//     It gives none if a retry has failed lately.
//   - A timer gives turns in any case, as probes: one at first, and twice as many each
//     time until any attempt fails.
//   - After a false alarm, all get their turn.
//
// The zero value is a gate for a healthy dependency.
type gate struct {
	// troubled says that the last attempt failed, or that a retry is held. It is written
	// under mu, and is all that a success reads while the dependency is healthy.
	troubled atomic.Bool

	mu      sync.Mutex
	history history
	held    queue.Queue[time.Duration] // each with its retryer's probe interval
	probes  int                        // the turns that the timer gave last; 0 after a failure
	timer   *time.Timer                // set only while a retry is held
}

// A heldRetry is a place in a gate's queue. It is woken when it has its turn.
type heldRetry = *queue.Waiter[time.Duration]

// succeeded notes an attempt that found the dependency healthy.
func (g *gate) succeeded(isRetry bool) {
	if g.troubled.Load() {
		g.succeededInTrouble(isRetry)
	}
}

func (g *gate) succeededInTrouble(isRetry bool) {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	switch falseAlarm := g.history.addSuccess(isRetry, now); {
	case falseAlarm:
		g.giveTurns(g.held.Len())
	case !isRetry:
		g.giveTurns(1)
	case !g.history.hasLiveTraffic() && !g.history.retriesFail(now):
		g.giveTurns(2)
	}
}

// failed notes an attempt that was Transient or a Throttle.
func (g *gate) failed(isRetry bool) {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	g.history.addFailure(isRetry, now)
	g.probes = 0
}

// sent notes a held retry that is sent.
func (g *gate) sent() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.history.letGo++
	g.history.letGoAt = time.Now()
}

// recall returns a copy of what the gate knows of the dependency.
func (g *gate) recall() history {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.history
}

// join holds a retry if the dependency is down or others are held. It also holds one that has
// not paid while those just let go still have the tokens. Otherwise it returns nil.
func (g *gate) join(probeInterval time.Duration, paid bool) heldRetry {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	if g.held.Len() == 0 && !g.history.down(now) && (paid || !g.history.catchingUp(now)) {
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
	g.troubled.Store(g.history.streak > 0 || g.held.Len() > 0)
	g.mu.Unlock()
}

func (g *gate) stopTimer() {
	if g.timer != nil {
		g.timer.Stop()
		g.timer = nil
	}
}
