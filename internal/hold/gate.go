// Package hold keeps retries back while a dependency is down, and lets them go when it is back.
//
// It only delays. A retry whose hold runs out is still sent if the quota pays for it.
package hold

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
)

const (
	// Probes come sooner than probeGap for a call that must fit this many before its deadline.
	probesBeforeDeadline = 40

	// Holds are running out if the oldest has less than lastMoment left. The price of a retry
	// then rises by its cost for every heldPerPrice calls that are held.
	lastMoment   = 100 * time.Millisecond
	heldPerPrice = 32

	// retryMemory is how long a failed retry keeps successful ones from giving turns.
	retryMemory = time.Second
)

// A Gate hears of every attempt at one dependency, and has the queue of its held retries. It gives
// them turns in order of arrival:
//
//   - A first attempt that succeeds gives one. Held retries so come back at the pace of live
//     traffic, and do not swamp a server that has only just started.
//   - A retry that succeeds gives two, unless one has failed lately. That empties the queue when
//     there is no such traffic.
//   - A timer gives turns in any case, as probes: one, and then twice as many each time until
//     an attempt fails.
//
// The zero value is a gate for a healthy dependency. It is safe for concurrent use.
type Gate struct {
	// troubled says that a success would change anything. It is written under mu, and is all
	// that a call reads while the dependency is healthy.
	troubled atomic.Bool
	tickets  atomic.Uint64 // the last that was given out

	mu       sync.Mutex
	evidence evidence
	held     queue.Queue[place]
	probes   int         // the turns that the timer gave last; 0 after a failure
	timer    *time.Timer // set only while a retry is held
}

// A place describes a held retry.
type place struct {
	end      time.Time // of the hold
	probeGap time.Duration
}

// Begin notes an attempt that is about to be sent.
func (g *Gate) Begin() Ticket {
	if !g.troubled.Load() {
		return 0
	}
	return Ticket(g.tickets.Add(1))
}

// A Verdict is what an attempt has shown of the dependency.
type Verdict int

const (
	// Void is for an attempt that shows nothing, as when its caller has left.
	Void Verdict = iota
	// Up is for any answer of a dependency that works.
	Up
	// Unclear is for an unknown error. That may be an answer, such as redis.Nil, of which a poller
	// sees little else. It may also come from the caller's own code, so only a retry's can
	// show that a dependency is back.
	Unclear
	// Failed is for an attempt that found the dependency unhealthy.
	Failed
)

// End notes how attempt t ended. Call it at most once for each Begin.
func (g *Gate) End(t Ticket, isRetry bool, v Verdict) {
	if v == Failed || g.troubled.Load() {
		g.end(t, isRetry, v)
	}
}

func (g *Gate) end(t Ticket, isRetry bool, v Verdict) {
	g.mu.Lock()
	defer g.unlock()
	switch e := &g.evidence; {
	case v == Failed:
		e.addFailure(t, Ticket(g.tickets.Load()), isRetry, time.Now())
		g.probes = 0
	case v == Void, v == Unclear && !isRetry && e.down(time.Now()):
		e.census.add(t, &e.census.void)
	case !e.addSuccess(t, isRetry):
	case !isRetry:
		g.giveTurns(1)
	case time.Since(e.retryFailedAt) > retryMemory:
		g.giveTurns(2)
	}
}

// A State is what a [Gate] knows at one moment.
type State struct {
	Down   bool
	Age    time.Duration // of the trouble; 0 if there is none
	Outage bool          // it has lasted for longer than calls are held
	Hold   bool          // a retry should wait for a turn
	Held   int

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
	s := State{Down: e.down(now), Age: age, Outage: failing && age >= maxHold, Held: g.held.Len(), Price: 1}
	s.Hold = !s.Outage && (s.Down || s.Held > 0 && e.queueWillDrain(maxHold, now))
	if s.Down && s.Held > 0 && g.held.First().Value.end.Sub(now) < lastMoment {
		s.Price += uint(s.Held / heldPerPrice)
	}
	return s
}

// Wait holds a retry until it has a turn in which pay reports true, and then returns true.
// It returns false after limit, or when ctx ends. A retry that cannot pay keeps its place.
func (g *Gate) Wait(ctx context.Context, limit time.Duration, pay func() bool) bool {
	now := time.Now()
	end := now.Add(limit)
	gap := min(probeGap, max(pause.Left(ctx, now)/probesBeforeDeadline, time.Microsecond))
	g.mu.Lock()
	w := g.held.Join(place{end, gap})
	g.unlock()
	for pause.Until(ctx, w.Woken(), time.Until(end)) {
		if pay() {
			return true
		}
		if ctx.Err() != nil {
			break
		}
		g.mu.Lock()
		g.held.Rejoin(w)
		g.unlock()
	}
	g.mu.Lock()
	defer g.unlock()
	if !g.held.Leave(w) { // its turn has just come, and passes on
		g.giveTurns(1)
	}
	return false
}

func (g *Gate) giveTurns(n int) {
	for range min(n, g.held.Len()) {
		g.held.Serve(g.held.First())
	}
}

// probe runs when the timer fires.
func (g *Gate) probe() {
	g.mu.Lock()
	defer g.unlock()
	pause.Clear(&g.timer) // unlock starts it again
	g.probes = min(max(2*g.probes, 1), g.held.Len())
	g.giveTurns(g.probes)
}

// unlock brings troubled and the timer in line with what changed under mu, and releases it.
func (g *Gate) unlock() {
	switch first := g.held.First(); {
	case first == nil:
		pause.Clear(&g.timer)
		g.probes = 0
	case g.timer == nil:
		// Probes slow down, or those of a long hold would drain the quota.
		gap := max(first.Value.probeGap, g.evidence.run.age(time.Now())/8)
		g.timer = time.AfterFunc(gap, g.probe)
	}
	g.troubled.Store(g.held.Len() > 0 || g.evidence.wantsSuccesses())
	g.mu.Unlock()
}
