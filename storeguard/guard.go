// Package storeguard stands between callers and a remote store that may fail or hang. A
// window.Limiter and the fleet's retry quota use it, so most programs never import it. It
// is for those who write a store that queues its calls, or a limiter of their own.
package storeguard

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"sync"
	"time"
)

// ProbeInterval is the pause between tries of a shard that is down.
const ProbeInterval = time.Second

const (
	maxErrors       = 3           // so many in a row take a shard down, as one timeout does
	maxProbes       = 16          // bounds the calls left behind in a shard that never returns
	foreignInterval = time.Minute // the least time between warnings about foreign data
)

var (
	// ErrForeignData is a fault of one key, not of the store.
	ErrForeignData = errors.New("the key holds someone else's data")

	errDown    = errors.New("the store is down")
	errTimeout = errors.New("no answer")
)

// A Guard times out calls to one store. For each of the store's shards, it logs when that
// starts to fail and when it is back, and lets only probes through while it is down.
//
// It is safe for concurrent use. Make one with [New], and call through it with [Do].
type Guard struct {
	timeout time.Duration
	logger  *slog.Logger

	mu     sync.Mutex // guards the shards' fields too
	shards map[string]*shard
}

type shard struct {
	name string

	// phase counts the changes between up (even) and down (odd). The outcome of a call
	// that began in an earlier phase is ignored.
	phase  uint64
	probes int // still running
	errors int // in a row

	warned  bool // its failure has been logged, and its return has not
	foreign bool // the last answer was about foreign data

	lastError, nextProbe, nextForeign time.Time

	roundTrip time.Duration // the quickest answer since it was last down

	// The latest answer to a call that had waited long, which is a sign of a queue.
	slowBegan, slowAnswered time.Time
}

func (s *shard) down() bool { return s.phase%2 == 1 }

// New returns a Guard that waits for a silent store for timeout, or without limit if that
// is not above zero. A nil logger means slog.Default().
//
// Any call may have to connect first, so it also gets eight times the shard's quickest round
// trip, up to four times timeout. Until a round trip has been measured, it gets that maximum.
// So does a probe of a shard that is down, though its caller waits only as long as usual.
func New(timeout time.Duration, logger *slog.Logger) *Guard {
	const longest = math.MaxInt64 / 5 // with the time to connect, this still fits a Duration
	return &Guard{timeout: min(max(timeout, 0), longest), logger: cmp.Or(logger, slog.Default()), shards: map[string]*shard{}}
}

// Failing reports whether the latest call to the shard failed, or found foreign data.
func (g *Guard) Failing(shard string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.shards[shard]
	return s != nil && (s.errors > 0 || s.foreign)
}

// admit returns a new call, or nil if its shard is down and no probe is due.
func (g *Guard) admit(o Options) *Call {
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.shards[o.Shard]
	if s == nil {
		s = &shard{name: o.Shard, roundTrip: g.longestRoundTrip()}
		g.shards[o.Shard] = s
	}
	probe := s.down() && !o.Insist
	if probe && (now.Before(s.nextProbe) || s.probes == maxProbes) {
		return nil
	}
	c := &Call{guard: g, shard: s, phase: s.phase, errorsBefore: s.errors, probe: probe, began: now, patience: g.patience(s.roundTrip)}
	if probe {
		s.nextProbe = now.Add(ProbeInterval)
		s.probes++
		// The shard may have moved further away. If its old round trip limited the probes
		// too, none would ever be answered. So a probe goes on after its caller has given up.
		c.callerPatience, c.patience = c.patience, g.patience(g.longestRoundTrip())
	}
	return c
}

// patience is the timeout, plus the time to connect to a shard that has the given round trip.
func (g *Guard) patience(roundTrip time.Duration) time.Duration { return g.timeout + 8*roundTrip }

// longestRoundTrip is what a shard's round trip is taken for, until it has shown a shorter one.
func (g *Guard) longestRoundTrip() time.Duration { return g.timeout / 2 }

func (g *Guard) endProbe(s *shard) {
	g.mu.Lock()
	defer g.mu.Unlock()
	s.probes--
}

// lastAnswerAhead returns when the shard last answered a slow call that began before c, or
// about then. Such calls are finite, so they cannot put c's timeout off for ever.
func (g *Guard) lastAnswerAhead(c *Call) time.Time {
	g.mu.Lock()
	defer g.mu.Unlock()
	if c.shard.slowBegan.Sub(c.began) < g.timeout/2 {
		return c.shard.slowAnswered
	}
	return time.Time{}
}

// record updates c's shard with c's outcome, and logs what has changed.
func (g *Guard) record(ctx context.Context, c *Call, err error) {
	s, now, foreign := c.shard, time.Now(), errors.Is(err, ErrForeignData)
	var warn, back, warnForeign bool
	g.mu.Lock()
	switch {
	case c.phase != s.phase:
	case err != nil && !foreign:
		warn = s.failed(c, now, errors.Is(err, errTimeout))
	default:
		back = s.answered(c, now)
		s.foreign, warnForeign = foreign, foreign && !now.Before(s.nextForeign)
		if warnForeign {
			s.nextForeign = now.Add(foreignInterval)
		}
	}
	g.mu.Unlock()

	if warn {
		g.loggerOf(s).WarnContext(ctx, "retryquota: the store is failing; using this process's fallback", "error", err.Error())
	}
	if back {
		g.loggerOf(s).InfoContext(ctx, "retryquota: the store is back")
	}
	if warnForeign {
		g.loggerOf(s).WarnContext(ctx, "retryquota: leaving a key alone; using this process's fallback for it", "error", err.Error())
	}
}

func (g *Guard) loggerOf(s *shard) *slog.Logger {
	if s.name == "" {
		return g.logger
	}
	return g.logger.With("shard", s.name)
}

func (s *shard) failed(c *Call, now time.Time, timedOut bool) (warn bool) {
	// Calls that were under way together may have shared one connection, so their errors
	// count as one.
	if c.errorsBefore >= s.errors {
		s.errors++
	}
	s.lastError = now
	if !c.probe { // a probe set the time of the next one when it began, and may fail long after that
		s.nextProbe = now.Add(ProbeInterval)
	}
	if timedOut || s.errors >= maxErrors {
		s.phase |= 1
	}
	warn, s.warned = !s.warned, true
	return warn
}

func (s *shard) answered(c *Call, now time.Time) (back bool) {
	if s.down() {
		s.roundTrip = c.guard.longestRoundTrip()
	}
	took := now.Sub(c.began)
	s.errors, s.roundTrip = 0, min(s.roundTrip, took)
	if took >= c.guard.timeout/2 {
		s.slowBegan, s.slowAnswered = c.began, now
	}
	// A shard that mixes errors with answers is not back yet, or the log would flood.
	back = s.warned && (s.down() || now.Sub(s.lastError) >= ProbeInterval)
	s.warned = s.warned && !back
	if s.down() {
		s.phase++
	}
	return back
}
