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
//   - A first attempt that succeeds gives one turn. Held retries therefore come back at the pace
//     of live traffic, and do not swamp a server that has only just started.
//   - A retry that succeeds gives two, which empties the queue when there is no such traffic.
//     It gives none if a retry has failed lately.
//   - A timer gives turns in any case, as probes: one at first, and twice as many each
//     time until any attempt fails.
//   - After a false alarm (see [fewCalls]), all held retries get their turn.
//
// The zero value is a gate for a healthy dependency.
type gate struct {
	// troubled says that a retry is held, or that an attempt has failed and none that began later
	// has succeeded. It is written under mu, and is all that a call reads while the dependency is
	// healthy.
	troubled atomic.Bool
	tickets  atomic.Uint64 // the last ticket that was given out

	mu      sync.Mutex
	history history
	drain   drain
	held    queue.Queue[probing]
	probes  int         // the turns that the timer gave last; 0 after a failure
	timer   *time.Timer // set only while a retry is held
}

// A heldRetry is a place in a gate's queue. It is woken when it has its turn.
type heldRetry = *queue.Waiter[probing]

// probing is the range of the time between probes, as a held retry's options give it.
type probing struct{ soonest, latest time.Duration }

// interval grows with the outage, or the probes of a long hold would use up the quota.
func (p probing) interval(outage time.Duration) time.Duration {
	return max(p.soonest, min(outage/5, p.latest))
}

// began notes an attempt that is about to be sent.
func (g *gate) began() ticket {
	if !g.troubled.Load() {
		return 0
	}
	return ticket(g.tickets.Add(1))
}

// succeeded notes an attempt that found the dependency up.
func (g *gate) succeeded(t ticket, isRetry bool) {
	if g.troubled.Load() {
		g.succeededInTrouble(t, isRetry)
	}
}

func (g *gate) succeededInTrouble(t ticket, isRetry bool) {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	leftover := g.drain.addSuccess(t, ticket(g.tickets.Load()))
	if leftover {
		return
	}
	falseAlarm := g.history.addSuccess(isRetry, now)
	switch {
	case falseAlarm:
		g.giveTurns(g.held.Len())
	case !isRetry:
		g.giveTurns(1)
	case !g.history.hasLiveTraffic(now) && !g.history.retriesFail(now):
		g.giveTurns(2)
	}
}

// failed notes an attempt that was Transient or a Throttle.
func (g *gate) failed(t ticket, isRetry bool) {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	g.drain.addFailure(t, ticket(g.tickets.Load()))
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

// join holds a retry if the dependency is down or others are held. It also holds an unpaid retry
// while retries that were just let go still have the tokens. Otherwise it returns nil.
func (g *gate) join(p probing, paid bool) heldRetry {
	now := time.Now()
	g.mu.Lock()
	defer g.unlock()
	if g.held.Len() == 0 && !g.history.down(now) && (paid || !g.history.catchingUp(now)) {
		return nil
	}
	return g.held.Join(p)
}

// rejoin gives back its place to a retry that could not use its turn.
func (g *gate) rejoin(w heldRetry) {
	g.mu.Lock()
	defer g.unlock()
	g.held.Rejoin(w)
}

// leave takes out a retry that waits no longer, and reports whether it has just got its turn.
func (g *gate) leave(w heldRetry) (hasTurn bool) {
	g.mu.Lock()
	defer g.unlock()
	return !g.held.Leave(w)
}

// cancel takes out a retry that will not be sent. If it has got its turn, the turn passes to the
// next retry.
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
		g.timer = time.AfterFunc(first.Value.interval(g.history.streakAge(time.Now())), g.probe)
	}
	g.troubled.Store(g.drain.suspected || g.held.Len() > 0)
	g.mu.Unlock()
}

func (g *gate) stopTimer() {
	if g.timer != nil {
		g.timer.Stop()
		g.timer = nil
	}
}
