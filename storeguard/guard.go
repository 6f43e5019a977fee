// Package storeguard stands between callers and a remote store that may fail or hang. A
// window.Limiter and the fleet's retry quota use it, so most programs never import it. It
// is for those who write a store that queues its calls, or a limiter of their own.
package storeguard

import (
	"cmp"
	"errors"
	"log/slog"
	"math"
	"sync"
	"time"
)

// ProbeInterval is the pause between probes, which are the calls that try a shard that is down.
const ProbeInterval = time.Second

const (
	maxTimeouts       = 5           // no call lasts longer than so many timeouts
	connectRoundTrips = 8           // a call gets so many on top of the timeout, in case it has to connect
	maxErrors         = 3           // so many in a row take a shard down, as one timeout does
	maxProbes         = 16          // bounds the calls left behind in a shard that never returns
	warningInterval   = time.Minute // the least time between warnings about foreign data, or about overload
)

var (
	// ErrForeignData is a fault of one key, not of the store.
	ErrForeignData = errors.New("the key holds someone else's data")

	errDown = errors.New("the store is down")
)

// A Guard times out calls to one store. For each of the store's shards, it logs when that
// starts to fail and when it is back, and lets only probes through while it is down. One
// timeout takes a shard down, and so do three errors in a row. A call that waits too long while
// the shard answers others fails by itself, with at most one warning a minute.
//
// It is safe for concurrent use. Make one with [New], and call through it with [Do].
type Guard struct {
	timeout time.Duration
	logger  *slog.Logger

	mu     sync.Mutex // guards the shards' fields too
	shards map[string]*shard
}

// New returns a Guard that waits for a silent store for timeout, or without limit if that
// is not above zero. A nil logger means slog.Default().
//
// Any call may have to connect first, so it also gets eight times the shard's quickest round
// trip. No call waits longer than [Guard.MaxWait]. It waits that long if no round trip has been
// measured yet, or if the shard keeps answering other calls.
func New(timeout time.Duration, logger *slog.Logger) *Guard {
	const longest = math.MaxInt64 / maxTimeouts
	return &Guard{timeout: min(max(timeout, 0), longest), logger: cmp.Or(logger, slog.Default()), shards: map[string]*shard{}}
}

// MaxWait returns the longest that a call waits, which is five timeouts, or 0 for no limit.
func (g *Guard) MaxWait() time.Duration { return maxTimeouts * g.timeout }

// Down reports whether only probes are let through to the shard.
func (g *Guard) Down(shard string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.shards[shard]
	return s != nil && s.down()
}

// Failing reports whether the latest call to the shard failed, or found foreign data.
func (g *Guard) Failing(shard string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.shards[shard]
	if s == nil {
		return false
	}
	return s.errors > 0 || s.foreign
}

// admit returns a new call, or nil if its shard is down and no probe is due.
func (g *Guard) admit(o Options) *Call {
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	s := g.shards[o.Shard]
	if s == nil {
		s = &shard{name: o.Shard, roundTrip: g.timeout / 2}
		g.shards[o.Shard] = s
	}
	probe := s.down() && !o.Insist
	if probe {
		if now.Before(s.nextProbe) || s.probes.Load() == maxProbes {
			return nil
		}
		s.nextProbe = now.Add(ProbeInterval)
		s.probes.Add(1)
	}
	return &Call{
		guard:        g,
		shard:        s,
		phase:        s.phase,
		errorsBefore: s.errors,
		probe:        probe,
		began:        now,
		patience:     g.timeout + connectRoundTrips*s.roundTrip,
	}
}

// silence returns the time since s last answered.
func (g *Guard) silence(s *shard) time.Duration {
	g.mu.Lock()
	defer g.mu.Unlock()
	return time.Since(s.lastAnswer)
}

// record updates c's shard with c's outcome, and logs what has changed.
func (g *Guard) record(c *Call, result outcome, err error) {
	s, now := c.shard, time.Now()
	var warnFailing, back, warnForeign, warnOverload bool
	g.mu.Lock()
	if c.phase == s.phase {
		switch result {
		case answered, foreignData:
			back = s.answered(c, now)
			s.foreign = result == foreignData
			warnForeign = s.foreign && s.foreignWarnings.allow(now)
		case overloaded:
			warnOverload = s.overloadWarnings.allow(now)
		case failed, timedOut:
			warnFailing = s.failed(c, result, now)
		case dropped: // it says nothing about the shard
		}
	}
	g.mu.Unlock()

	if warnFailing {
		c.log(slog.LevelWarn, "the store is failing; using this process's fallback", "error", err.Error())
	}
	if back {
		c.log(slog.LevelInfo, "the store is back")
	}
	if warnForeign {
		c.log(slog.LevelWarn, "leaving a key alone; using this process's fallback for it", "error", err.Error())
	}
	if warnOverload {
		c.log(slog.LevelWarn, "the store cannot keep up; using this process's fallback for calls that wait too long", "error", err.Error())
	}
}

func (c *Call) log(level slog.Level, message string, args ...any) {
	if c.shard.name != "" {
		args = append(args, "shard", c.shard.name)
	}
	c.guard.logger.Log(c.ctx, level, "retryquota: "+message, args...)
}
