package hold

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/queue"
)

const (
	// After a retry has failed, successful retries give no turns for retryMemory.
	retryMemory = time.Second

	// A slow answer shows a queue at the server only if this many in a row were prompt before the trouble.
	promptEnough = 16
)

// A Gate hears of every attempt at one dependency, and has the lines of its held retries.
// Call [Gate.Begin] before each attempt and [Gate.End] after it. Before a retry, ask [Gate.State]
// whether to [Gate.Wait].
//
// The zero value is a gate for a healthy dependency. It is safe for concurrent use.
type Gate struct {
	// troubled says that a success would change the evidence, or give a turn. It is written under
	// mu. While it is false, an attempt that succeeds takes no lock.
	troubled atomic.Bool

	// promptInARow counts the latest answers before the trouble that were not [Slow], up to promptEnough.
	promptInARow atomic.Int32

	latestTicket atomic.Uint64

	mu       sync.Mutex
	evidence evidence

	retries      queue.Queue[waiter] // those whose calls have attempts to spare
	lastAttempts queue.Queue[waiter]

	probeTimer *time.Timer // set only while retries is not empty
	probes     int         // how many turns the timer gave last time; 0 after a failure

	// swamped says that the latest answer was unusually slow, so the retries that
	// have been let go are forming a queue at the server.
	swamped bool

	lastAttemptRanOutAt time.Time // when the hold of a last attempt last ran out
	waitProvedWrongAt   time.Time // when a retry last failed after the wait that the server named
}

// A Ticket numbers the attempts that begin while a [Gate] is troubled, from 1. Others have 0.
// It tells an attempt that was sent after a failure from one that was already under way.
type Ticket uint64

// Begin notes an attempt that is about to be sent.
func (g *Gate) Begin() Ticket {
	if !g.troubled.Load() {
		return 0
	}
	return Ticket(g.latestTicket.Add(1))
}

// A Verdict is what an attempt has shown of the dependency.
type Verdict int

const (
	// Void is for an attempt that shows nothing, as when its caller has left.
	Void Verdict = iota
	// Up is for any answer of a dependency that works.
	Up
	// Slow is Up, for an answer that took a good part of the attempt's timeout.
	Slow
	// Partial is Up, for an attempt that did some work and then broke off. That may be how a restart begins.
	Partial
	// Unclear is for an unknown error. It may be an answer, such as redis.Nil, or it may come from the
	// caller's own code. So it counts as a success, but only a retry's shows that a dependency is back.
	Unclear
	// Failed is for an attempt that found the dependency unhealthy.
	Failed
	// FailedAfterWait is Failed, for a retry that first waited as long as the server had asked.
	FailedAfterWait
)

func (v Verdict) isFailure() bool { return v == Failed || v == FailedAfterWait }

// End notes how attempt t ended. Call it at most once for each Begin.
func (g *Gate) End(t Ticket, isRetry bool, v Verdict) {
	mayStartTrouble := v.isFailure() || v == Partial
	if mayStartTrouble || g.troubled.Load() {
		g.endInTrouble(t, isRetry, v)
		return
	}
	if v == Slow {
		g.promptInARow.Store(0)
	} else if v != Void && !g.usuallyPrompt() { // every healthy call comes here, and most need not write
		g.promptInARow.Add(1)
	}
}

func (g *Gate) usuallyPrompt() bool { return g.promptInARow.Load() >= promptEnough }

func (g *Gate) endInTrouble(t Ticket, isRetry bool, v Verdict) {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.reconcile()

	e, now := &g.evidence, time.Now()
	mayBeCallersOwn := v == Unclear && !isRetry
	switch {
	case v.isFailure():
		e.addFailure(t, Ticket(g.latestTicket.Load()), isRetry, now)
		g.probes = 0
		if v == FailedAfterWait {
			g.waitProvedWrongAt = now
		}
	case v == Void, mayBeCallersOwn && e.down(now):
		e.sinceFailure.addVoid(t)
	case e.isFromShutdown(t): // it shows nothing
	default:
		e.addSuccess(t, isRetry)
		g.giveTurnsAfterSuccess(isRetry, v, now)
	}

	// Last attempts can all go at once. They are few, since each follows a retry that has failed.
	if recovered := !e.sinceFailure.open; recovered {
		giveTurns(&g.lastAttempts, g.lastAttempts.Len())
		if v == Partial { // so that one failure after it is cause for suspicion
			e.sinceFailure = newTally(Ticket(g.latestTicket.Load()))
		}
	}
}

// giveTurnsAfterSuccess lets held retries go, as fast as the dependency has shown that it can take them.
func (g *Gate) giveTurnsAfterSuccess(isRetry bool, v Verdict, now time.Time) {
	g.swamped = v == Slow && g.usuallyPrompt()
	switch {
	case g.swamped:
		g.probes = 0 // more retries would make the server's queue longer, until all of it times out
	case !isRetry:
		// The backlog comes back at the pace of live traffic, which at most doubles the load.
		giveTurns(&g.retries, 1)
	case now.Sub(g.evidence.retryFailedAt) > retryMemory:
		// Two for one empties the line when there is no live traffic.
		giveTurns(&g.retries, 2)
	}
}

// held returns the length of both lines.
func (g *Gate) held() int { return g.retries.Len() + g.lastAttempts.Len() }

// reconcile updates what follows from the lines and the evidence. Call it after each change, with mu held.
func (g *Gate) reconcile() {
	if g.retries.Len() == 0 {
		g.stopProbing()
		g.swamped = false
	} else if g.probeTimer == nil {
		g.scheduleProbe()
	}
	g.troubled.Store(g.held() > 0 || g.evidence.wantsSuccesses())
}
