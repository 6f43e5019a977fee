package hold

import (
	"cmp"
	"math"
	"time"
)

const (
	// A run of failures shows that the dependency is down if its chance is below longOdds. It
	// takes at least shortestRun, which is what a failure rate of 10% needs.
	longOdds    = 1e-6
	shortestRun = 6

	// A census also counts its eldest attempts apart. They are few, so it takes well over half of them.
	eldest, mostOfEldest = 32, 20

	// A run is forgotten after runMemory without another failure.
	runMemory = 5 * time.Second

	// probeGap is the usual time between the retries that test a dependency that is down.
	probeGap = 200 * time.Millisecond

	// The usual failure rate is a running mean of about this many first attempts.
	meanOf = 32
)

// A Ticket numbers the attempts that begin while a [Gate] is troubled, from 1. Others have 0.
type Ticket uint64

// evidence is what the latest attempts of all calls say about the dependency. It has no lock,
// and is handed the time.
type evidence struct {
	run    run
	census census
	downAt time.Time // when it was last found to be down

	// usual is the share of first attempts that fail. It does not rise while the dependency is down.
	usual      float64
	moderateAt time.Time // when usual was last at most 3/4

	callFailedAt, retryFailedAt time.Time
	lastRetryFailed             bool
}

// A run is failures with no success in between.
type run struct {
	length, needed int
	calls          int // the first attempts among them
	last           time.Time
	downSince      time.Time // zero until it has shown the dependency to be down
}

// age returns for how long the run has shown the dependency to be down.
func (r *run) age(now time.Time) time.Duration {
	if r.downSince.IsZero() {
		return 0
	}
	return now.Sub(r.downSince)
}

// A census follows the attempts that begin after a failure, until one of them succeeds. Failures
// often come back sooner than successes, so a run proves little while most of them are under way.
type census struct {
	open         bool
	after, until Ticket // it covers the tickets above after, up to the latest that has ended
	failed, void uint64
	eldestFailed int // of its first eldest tickets
}

// add counts attempt t in tally, unless it began before the census did.
func (c *census) add(t Ticket, tally *uint64) {
	if t > c.after {
		*tally++
		c.until = max(c.until, t)
	}
}

func (c *census) addFailure(t Ticket) {
	c.add(t, &c.failed)
	if t > c.after && t <= c.after+eldest {
		c.eldestFailed++
	}
}

// mostFail reports whether most attempts in the census have failed, or most of its eldest. Those
// tell sooner when failures are slow, since new attempts keep joining the rest.
func (c *census) mostFail() bool { return c.failedAtLeast(0.5) || c.eldestFailed >= mostOfEldest }

// failedAtLeast reports whether that share of the attempts in the census have failed.
func (c *census) failedAtLeast(share float64) bool {
	return float64(c.failed) >= share*float64(uint64(c.until-c.after)-c.void)
}

func (e *evidence) down(now time.Time) bool {
	r := &e.run
	return r.calls >= 2 && r.length >= r.needed && e.census.mostFail() && now.Sub(r.last) < runMemory
}

// queueWillDrain reports whether, after a recovery, new retries should go behind those that are
// still held. While retries fail, each success may bring several more of them, until all callers are
// held. So they then do that only for maxHold, and not where most calls fail anyway.
func (e *evidence) queueWillDrain(maxHold time.Duration, now time.Time) bool {
	return !e.lastRetryFailed || e.usual <= 0.5 && now.Sub(e.downAt) < maxHold
}

// age returns for how long the dependency has been down. An outage in which a few successes keep
// ending the run counts from when nearly all calls began to fail.
func (e *evidence) age(now time.Time) (age time.Duration, failing bool) {
	if e.down(now) {
		age, failing = e.run.age(now), true
	}
	if e.usual > 0.9 && e.lastRetryFailed && now.Sub(e.run.last) < runMemory {
		age, failing = max(age, now.Sub(e.moderateAt)), true
	}
	return age, failing
}

// wantsSuccesses reports whether a success would tell anything new.
func (e *evidence) wantsSuccesses() bool { return e.census.open || e.usual > 0.06 }

// addFailure notes a failure of attempt t. latest is the last ticket that has been given out.
func (e *evidence) addFailure(t, latest Ticket, isRetry bool, now time.Time) {
	if now.Sub(e.run.last) >= runMemory {
		e.run, e.census = run{}, census{}
	}
	if e.run.length == 0 {
		needed := math.Ceil(math.Log(longOdds) / math.Log(min(e.usual, 0.999)))
		e.run = run{needed: max(int(needed), shortestRun)}
	}
	if c := &e.census; !c.open {
		*c = census{open: true, after: latest, until: latest}
	} else {
		c.addFailure(t)
	}
	if e.usual <= 0.75 {
		e.moderateAt = now
	}

	if isRetry {
		e.lastRetryFailed = true
		// A probe's failure is left out if no new calls come, since their successes will then give no turns.
		if !e.down(now) || now.Sub(e.callFailedAt) < probeGap {
			e.retryFailedAt = now
		}
	} else {
		e.callFailedAt = now
		if !e.down(now) {
			e.usual += (1 - e.usual) / meanOf
		}
		e.run.calls++
	}
	if !isRetry || e.run.needed == shortestRun { // where calls often fail, their retries are no news
		e.run.length++
	}
	e.run.last = now
	if e.down(now) {
		e.downAt, e.run.downSince = now, cmp.Or(e.run.downSince, now)
	}
}

// addSuccess notes a success of attempt t, and reports whether it counts. It does not if it began
// before the failures did and nearly all attempts since have failed: a server that is shutting
// down finishes the requests that it has.
func (e *evidence) addSuccess(t Ticket, isRetry bool) (counts bool) {
	if c := &e.census; t > c.after {
		c.open = false
	} else if c.open && c.failed >= shortestRun && c.failedAtLeast(0.9) {
		return false
	}
	e.run = run{last: e.run.last}
	if isRetry {
		e.lastRetryFailed = false
	} else {
		e.usual -= e.usual / meanOf
	}
	return true
}
