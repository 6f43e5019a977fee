// Package guard stands between callers and a remote store that may fail or hang.
package guard

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

const (
	// ProbeInterval is the pause between tries of a store that is down.
	ProbeInterval = time.Second

	// maxProbes bounds the calls left behind in a store that never returns.
	maxProbes = 16

	// maxErrors in a row take a store down, as one timeout does.
	maxErrors = 3

	// patchyFor is how long a store that has mixed errors with answers is taken to have
	// lost only some keys: a shard, say. Its errors then have to last a ProbeInterval to
	// take it down, so that its other keys stay limited.
	patchyFor = 10 * time.Second

	// foreignInterval is the least time between warnings about foreign data.
	foreignInterval = time.Minute
)

var (
	// ErrForeignData is a fault of one key, not of the store.
	ErrForeignData = errors.New("the key holds someone else's data")

	errDown    = errors.New("the store is down")
	errTimeout = errors.New("no answer")
)

// A Guard times out calls to one store, notices when it fails and when it is back, logs
// both, and while it is down lets only an occasional probe through.
type Guard struct {
	timeout time.Duration // 0 for none
	logger  *slog.Logger
	start   time.Time // all times are since this

	mu sync.Mutex
	// phase counts the changes between up (even) and down (odd). A call that began in
	// an earlier phase has nothing to say about this one.
	phase     uint64
	nextProbe time.Duration
	probes    int // still running

	errors                int // in a row
	firstError, lastError time.Duration
	patchyUntil           time.Duration
	warned                bool // and not yet said that the store is back
	foreign               bool // the last answer was about foreign data
	nextForeign           time.Duration

	// The latest answer to a call that had waited long, which is a sign of a queue.
	slowBegan, slowAnswered time.Duration
}

// New returns a Guard for a store that is up.
func New(timeout time.Duration, logger *slog.Logger) *Guard {
	return &Guard{timeout: timeout, logger: logger, start: time.Now()}
}

func (g *Guard) now() time.Duration { return time.Since(g.start) }

// Failing reports whether the latest call got no use out of the store.
func (g *Guard) Failing() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.errors > 0 || g.foreign
}

// A ticket lets one call through.
type ticket struct {
	phase uint64
	began time.Duration
	probe bool
}

func (g *Guard) admit(insist bool) (ticket, bool) {
	now := g.now()
	g.mu.Lock()
	defer g.mu.Unlock()
	t := ticket{phase: g.phase, began: now, probe: g.phase%2 == 1 && !insist}
	if t.probe {
		if now < g.nextProbe || g.probes == maxProbes {
			return t, false
		}
		g.nextProbe = now + ProbeInterval
		g.probes++
	}
	return t, true
}

func (g *Guard) endProbe() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.probes--
}

// working reports whether the store has just answered a call that was ahead of one that
// began then. There are only so many of those, so this cannot stay true.
func (g *Guard) working(began, now time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.slowAnswered > began && now-g.slowAnswered < g.timeout/2 && g.slowBegan-began < g.timeout/2
}

// record draws the consequences of a call's end.
func (g *Guard) record(ctx context.Context, t ticket, err error) {
	now, foreign := g.now(), errors.Is(err, ErrForeignData)
	var warn, back, warnForeign bool
	g.mu.Lock()
	switch {
	case t.phase != g.phase:
	case err != nil && !foreign:
		warn = g.failed(now, errors.Is(err, errTimeout))
	default:
		back = g.answered(t.began, now)
		g.foreign = foreign
		if warnForeign = foreign && now >= g.nextForeign; warnForeign {
			g.nextForeign = now + foreignInterval
		}
	}
	g.mu.Unlock()

	if warn {
		g.logger.WarnContext(ctx, "retryquota: the store is failing; using this process's fallback", "error", err.Error())
	}
	if back {
		g.logger.InfoContext(ctx, "retryquota: the store is back")
	}
	if warnForeign {
		g.logger.WarnContext(ctx, "retryquota: leaving a key alone; using this process's fallback for it", "error", err.Error())
	}
}

func (g *Guard) failed(now time.Duration, timedOut bool) (warn bool) {
	if g.errors++; g.errors == 1 {
		g.firstError = now
	}
	g.lastError, g.nextProbe = now, now+ProbeInterval
	if timedOut || g.errors >= maxErrors && (now >= g.patchyUntil || now-g.firstError >= ProbeInterval) {
		g.phase |= 1
	}
	warn, g.warned = !g.warned, true
	return warn
}

func (g *Guard) answered(began, now time.Duration) (back bool) {
	if now-began >= g.timeout/2 {
		g.slowBegan, g.slowAnswered = began, now
	}
	if g.errors > 0 {
		g.errors, g.patchyUntil = 0, now+patchyFor
	}
	wasDown := g.phase%2 == 1
	if wasDown {
		g.phase++
	}
	back = g.warned && (wasDown || now-g.lastError >= ProbeInterval)
	g.warned = g.warned && !back
	return back
}
