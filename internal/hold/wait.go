package hold

import (
	"context"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
)

const (
	// probeGap is the usual time between the retries that test a dependency that is down.
	probeGap = 200 * time.Millisecond

	// Probes come sooner than probeGap for a call that must fit this many before its deadline.
	probesBeforeDeadline = 40
)

// A waiter is a held retry.
type waiter struct {
	until    time.Time     // when its hold runs out
	probeGap time.Duration // the time between probes while it is first in line
}

// Wait holds a retry until it has a turn in which pay reports true, and then returns true.
// It returns false after limit, or when ctx ends. A retry that cannot pay keeps its place.
// isLast says that the retry is its call's last attempt, and must not be a probe.
func (g *Gate) Wait(ctx context.Context, limit time.Duration, isLast bool, pay func() bool) bool {
	line := &g.retries
	if isLast {
		line = &g.lastAttempts
	}
	now := time.Now()
	until := now.Add(limit)
	gap := min(probeGap, max(pause.Left(ctx, now)/probesBeforeDeadline, time.Microsecond))

	g.mu.Lock()
	w := line.Join(waiter{until, gap})
	if isLast && g.hasRecovered() { // since the caller asked for the State
		line.Serve(w)
	}
	g.reconcile()
	g.mu.Unlock()

	for pause.Until(ctx, w.Woken(), time.Until(until)) {
		if pay() {
			return true
		}
		if ctx.Err() != nil {
			break
		}
		g.mu.Lock()
		line.Rejoin(w)
		g.reconcile()
		g.mu.Unlock()
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.reconcile()
	hasUnusedTurn := !line.Leave(w) // it came just as the wait ended
	ranOut := !hasUnusedTurn && ctx.Err() == nil
	switch {
	case isLast && ranOut:
		g.lastAttemptRanOutAt = time.Now()
	case !isLast && hasUnusedTurn:
		giveTurns(line, 1)
	}
	return false
}

// hasRecovered reports whether an attempt has succeeded since the failures, and the backlog has gone.
func (g *Gate) hasRecovered() bool { return !g.evidence.sinceFailure.open && g.retries.Len() == 0 }

// giveTurns lets the first n waiters of line go, or all if there are fewer.
func giveTurns(line *queue.Queue[waiter], n int) {
	for range min(n, line.Len()) {
		line.Serve(line.First())
	}
}

// scheduleProbe starts the timer, for a line of retries that is not empty.
func (g *Gate) scheduleProbe() {
	// Probes slow down as the trouble goes on, or those of a long hold would drain the quota.
	gap := max(g.retries.First().Value.probeGap, g.evidence.run.age(time.Now())/8)
	g.probeTimer = time.AfterFunc(gap, g.probe)
}

// probe gives one turn, and then twice as many each time until an attempt fails. The doubling
// keeps the line moving when answers take longer than the time between probes.
func (g *Gate) probe() {
	g.mu.Lock()
	defer g.mu.Unlock()
	pause.Clear(&g.probeTimer)
	g.probes = min(max(2*g.probes, 1), g.retries.Len())
	giveTurns(&g.retries, g.probes)
	g.reconcile()
}

func (g *Gate) stopProbing() {
	pause.Clear(&g.probeTimer)
	g.probes = 0
}
