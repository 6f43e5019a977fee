package hold

import (
	"cmp"
	"math"
	"time"
)

const (
	// A run of failures shows that the dependency is down if its chance is below longOdds. It
	// takes at least shortestRun failures, which is what a failure rate of 10% needs.
	longOdds    = 1e-6
	shortestRun = 6

	// A run is forgotten after runMemory without another failure.
	runMemory = 5 * time.Second

	// failureRate and steadyRate are running means of about this many first attempts.
	meanOf, steadyMeanOf = 32, 128
)

// These are levels of the failure rate.
const (
	negligibleRate = 0.06 // up to here, successes are not worth taking a lock for
	rareRate       = 0.25 // up to here, failures are cause for suspicion
	highRate       = 0.75 // an outage with a few successes in it begins when the rate passes this
	outageRate     = 0.9
)

// evidence is what the latest attempts of all calls say about the dependency. It has no lock,
// and is handed the time.
type evidence struct {
	run          run
	sinceFailure tally
	downAt       time.Time // when the dependency was last found to be down

	// failedAgain says that an attempt that was sent after a failure has failed too, and none has
	// succeeded since. Unlike a run, it is not forgotten, since a lone call's attempts may be far apart.
	failedAgain bool

	// These two are the share of recent first attempts that failed. Neither rises while the dependency is down.
	//
	// steadyRate says what is usual, and so how surprising a run of failures is. The first failures of a
	// restart hardly move it. It is forgotten with the run, since at a quiet client it may be from long ago.
	// failureRate moves faster, and shows that nearly all calls have begun to fail.
	steadyRate, failureRate float64
	rateWasModerateAt       time.Time // the latest failure at which failureRate was at most highRate

	firstAttemptFailedAt, retryFailedAt time.Time
	latestRetryFailed                   bool
}

// A run is failures with no success in between.
type run struct {
	length    int
	needed    int // the length that is too much for chance
	calls     int // the first attempts among the failures
	latest    time.Time
	downSince time.Time // zero until the run has shown the dependency to be down
}

// newRun starts a run at a dependency whose calls usually fail at that rate.
func newRun(rate float64) run {
	needed := math.Ceil(math.Log(longOdds) / math.Log(min(rate, 0.999)))
	return run{needed: max(int(needed), shortestRun)}
}

// beyondChance reports whether the run is too long for bad luck. One call proves nothing, since
// its own request may be at fault.
func (r *run) beyondChance() bool { return r.length >= r.needed && r.calls >= 2 }

func (r *run) forgotten(now time.Time) bool { return now.Sub(r.latest) >= runMemory }

// age returns for how long the run has shown the dependency to be down.
func (r *run) age(now time.Time) time.Duration {
	if r.downSince.IsZero() {
		return 0
	}
	return now.Sub(r.downSince)
}

// suspect reports whether the dependency may be down, though there may be too few calls to be sure.
func (e *evidence) suspect() bool { return e.failedAgain && e.steadyRate <= rareRate }

// down reports whether the failures leave no doubt.
func (e *evidence) down(now time.Time) bool {
	if !e.run.beyondChance() || e.run.forgotten(now) {
		return false
	}
	return e.sinceFailure.mostFailed()
}

// age returns for how long the dependency has been failing, if it is.
func (e *evidence) age(now time.Time) (age time.Duration, failing bool) {
	if e.down(now) {
		age, failing = e.run.age(now), true
	}
	// A few successes can keep ending the run. Such an outage counts from when most calls began to fail.
	nearlyAllFail := e.failureRate > outageRate && e.latestRetryFailed
	if nearlyAllFail && !e.run.forgotten(now) {
		age, failing = max(age, now.Sub(e.rateWasModerateAt)), true
	}
	return age, failing
}

// backlogWillDrain reports whether, after a recovery, new retries can safely queue behind the held ones.
//
// While retries keep failing, the line may grow faster than successes shorten it, until every caller
// is held. In that case new retries join only for maxHold, and not at all where most calls fail anyway.
func (e *evidence) backlogWillDrain(maxHold time.Duration, now time.Time) bool {
	if !e.latestRetryFailed {
		return true
	}
	return e.failureRate <= 0.5 && now.Sub(e.downAt) < maxHold
}

// wantsSuccesses reports whether a success would tell anything new.
func (e *evidence) wantsSuccesses() bool {
	return e.sinceFailure.open || max(e.steadyRate, e.failureRate) > negligibleRate
}

// addFailure notes a failure of attempt t. latest is the last ticket that has been given out.
func (e *evidence) addFailure(t, latest Ticket, isRetry bool, now time.Time) {
	if e.sinceFailure.open && e.sinceFailure.covers(t) {
		e.failedAgain = true
	}
	if e.run.forgotten(now) {
		e.run, e.sinceFailure, e.steadyRate = run{}, tally{}, 0
	}
	if e.sinceFailure.open {
		e.sinceFailure.addFailure(t)
	} else {
		e.sinceFailure = newTally(latest)
	}
	if e.run.length == 0 {
		e.run = newRun(e.steadyRate)
	}
	if e.failureRate <= highRate {
		e.rateWasModerateAt = now
	}

	if isRetry {
		e.addFailedRetry(now)
	} else {
		e.addFailedFirstAttempt(now)
	}
	e.run.latest = now
	if e.down(now) {
		e.downAt = now
		e.run.downSince = cmp.Or(e.run.downSince, now)
	}
}

// addToRates counts a first attempt, which is 1 if it failed and 0 if it succeeded.
func (e *evidence) addToRates(failed float64) {
	e.failureRate += (failed - e.failureRate) / meanOf
	e.steadyRate += (failed - e.steadyRate) / steadyMeanOf
}

func (e *evidence) addFailedFirstAttempt(now time.Time) {
	e.firstAttemptFailedAt = now
	if !e.down(now) {
		e.addToRates(1)
	}
	e.run.calls++
	e.run.length++
}

func (e *evidence) addFailedRetry(now time.Time) {
	e.latestRetryFailed = true

	// After retryFailedAt, successful retries give no turns for a while, and leave that to new calls.
	// A client that makes no new calls would then be stuck, so its failed probes are left out.
	makesNewCalls := now.Sub(e.firstAttemptFailedAt) < probeGap
	isProbe := e.down(now)
	if makesNewCalls || !isProbe {
		e.retryFailedAt = now
	}

	// A failed retry lengthens the run only where failures are rare. Elsewhere it is no news.
	failuresAreRare := e.run.needed == shortestRun
	if failuresAreRare {
		e.run.length++
	}
}

// isFromShutdown reports whether a success of attempt t should be ignored. A server that is shutting
// down finishes the requests that it already has, while nearly all new ones fail.
func (e *evidence) isFromShutdown(t Ticket) bool {
	since := &e.sinceFailure
	if !since.open || since.covers(t) {
		return false
	}
	return since.failed >= shortestRun && since.failedAtLeast(0.9)
}

// addSuccess notes a success of attempt t.
func (e *evidence) addSuccess(t Ticket, isRetry bool) {
	if e.sinceFailure.covers(t) {
		e.sinceFailure.open, e.failedAgain = false, false
	}
	e.run = run{latest: e.run.latest}
	if isRetry {
		e.latestRetryFailed = false
	} else {
		e.addToRates(0)
	}
}
