package storeguard

import (
	"sync/atomic"
	"time"
)

// A shard is the health of one part of a store. Its Guard's mu guards all fields but probes.
type shard struct {
	name   string
	probes atomic.Int32 // still running

	// phase counts the changes between up (even) and down (odd). The outcome of a call
	// that began in an earlier phase is ignored.
	phase  uint64
	errors int // in a row

	warned  bool // its failure has been logged, and its return has not
	foreign bool // the last answer was about foreign data

	lastAnswer, lastError, nextProbe  time.Time
	foreignWarnings, overloadWarnings warningLimit

	// roundTrip is the quickest answer since the shard was last down, and at most half of the timeout.
	roundTrip time.Duration
}

func (s *shard) down() bool { return s.phase%2 == 1 }

// failed notes that c failed or timed out, and reports whether to log that the shard is failing.
func (s *shard) failed(c *Call, result outcome, now time.Time) (warn bool) {
	// Calls that were under way together may have shared one connection, so their errors
	// count as one.
	if c.errorsBefore >= s.errors {
		s.errors++
	}
	s.lastError = now
	if !c.probe { // a probe set the time of the next one when it began, and may fail long after that
		s.nextProbe = now.Add(ProbeInterval)
	}
	if !s.down() && takesShardDown(result, s.errors) {
		s.phase++
	}
	warn = !s.warned
	s.warned = true
	return warn
}

func takesShardDown(result outcome, errorsInARow int) bool {
	return result == timedOut || errorsInARow >= maxErrors
}

// answered notes that c was answered, and reports whether to log that the shard is back.
func (s *shard) answered(c *Call, now time.Time) (back bool) {
	// A shard that mixes errors with answers is not back yet, or the log would flood.
	recovered := s.down() || now.Sub(s.lastError) >= ProbeInterval
	if s.warned && recovered {
		s.warned, back = false, true
	}
	if s.down() {
		s.phase++
		s.roundTrip = c.guard.timeout / 2 // it may have come back somewhere else
	}
	s.errors, s.lastAnswer = 0, now
	s.roundTrip = min(s.roundTrip, now.Sub(c.began))
	return back
}

// A warningLimit lets one kind of warning be logged once in each warningInterval.
type warningLimit struct{ next time.Time }

func (w *warningLimit) allow(now time.Time) bool {
	if now.Before(w.next) {
		return false
	}
	w.next = now.Add(warningInterval)
	return true
}
