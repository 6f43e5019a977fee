package pace

import "time"

const (
	// convincingRun is the number of timeouts in a row that turns the limit on.
	convincingRun = 6

	// minLimit is where the limit starts, and the lowest that it goes. So few attempts are taken never
	// to queue behind one another.
	minLimit = 4

	// unnumbered is the number of an attempt that was sent while the limit was off.
	unnumbered = 0
)

// A limitRule finds how many attempts a dependency can have in flight without queueing them. An
// attempt that was queued lowers the limit, and any other answer raises it.
//
// A queue delays every attempt behind it. So an attempt that is slow, or times out, counts as queued
// only if no later attempt has been answered promptly. That tells a queue from requests that hang, or
// are slow by nature. To know which attempt is later, the rule numbers them from 1.
type limitRule struct {
	limit   float64 // 0 while the limit is off
	tooHigh float64 // the limit at which a queue last caused a run of timeouts; 0 if none has

	inFlight   int    // numbered attempts
	lastSent   uint64 // the number of the latest attempt
	lastPrompt uint64 // the highest number that was answered promptly

	// recentLatency is the mean of the last few answers. baseline is its lowest value since the limit was
	// last at minLimit, and so stands for the latency without a queue. If the baseline were the fastest
	// single answer, ordinary spread would look like a queue.
	recentLatency, baseline time.Duration

	// backlog counts the unnumbered attempts that have timed out. The dependency may have to work them all
	// off before it answers again, so each of them excuses the timeout of one numbered attempt.
	backlog int

	timeoutsInARow int
	lastDeadline   time.Time // the call's deadline, if that caused the latest timeout

	turnedOnAt time.Time
	neededAt   time.Time // when an attempt last timed out, or a call waited for a slot
	trial      trial
}

func (r *limitRule) isOn() bool { return r.limit > 0 }

func (r *limitRule) hasGivenUp() bool { return r.trial.lastFailed }

func (r *limitRule) isFull() bool { return r.isOn() && float64(r.inFlight) >= r.limit }

// needsAnswers reports whether an answer would change anything.
func (r *limitRule) needsAnswers() bool {
	if r.isOn() || r.hasGivenUp() {
		return true
	}
	return r.timeoutsInARow > 0 // an answer would end the run
}

// send notes that an attempt is sent, and returns its number. Call leave when it is no longer in flight.
func (r *limitRule) send() (number uint64) {
	if !r.isOn() {
		return unnumbered
	}
	r.inFlight++
	r.lastSent++
	return r.lastSent
}

// leave notes that the attempt of that number is no longer in flight.
func (r *limitRule) leave(number uint64) {
	if number != unnumbered {
		r.inFlight--
	}
}

// answered notes that the attempt of that number was answered after took.
func (r *limitRule) answered(number uint64, took time.Duration) {
	endsRun := r.timeoutsInARow >= convincingRun
	r.timeoutsInARow = 0
	r.trial.score++
	if !r.isOn() {
		return
	}
	if number == unnumbered {
		// The timeouts may have been a false alarm. The attempts that were then under way raise the
		// limit back to their own number, within one round trip.
		r.limit++
		return
	}

	r.backlog = 0
	r.measure(took)
	if isPrompt := took <= r.baseline+r.baseline/4; isPrompt {
		r.lastPrompt = max(r.lastPrompt, number)
		if endsRun {
			// The dependency answered nothing for a while, and is back without a queue. To climb from
			// minLimit would take many round trips.
			r.limit = max(r.limit, r.tooHigh/2)
		}
	}
	if r.wasQueued(number) {
		r.lower(0.5)
	} else {
		r.raise()
	}
}

// wasQueued reports whether a queue may have delayed the attempt of that number: neither it nor any later
// attempt has been answered promptly.
func (r *limitRule) wasQueued(number uint64) bool { return number > r.lastPrompt }

// measure takes in the latency of an answer.
func (r *limitRule) measure(took time.Duration) {
	// At minLimit there is no queue. If an answer is slow even then, the dependency has become slower.
	if r.baseline == 0 || r.limit == minLimit {
		r.recentLatency, r.baseline = took, took
	}
	r.recentLatency += (took - r.recentLatency) / 4
	r.baseline = min(r.baseline, r.recentLatency)
}

// raise adds one to the limit, which doubles it in each round trip. A queue shows only a round trip later,
// and by then that speed has overshot. So near a limit that has proved too high, raise adds only a quarter.
func (r *limitRule) raise() {
	isMostlyUnused := r.limit >= 2*float64(r.inFlight)
	if isMostlyUnused { // the answer says nothing about a higher limit
		return
	}
	if isNearTooHigh := r.tooHigh > 0 && r.limit > r.tooHigh/2; isNearTooHigh {
		r.limit += 0.25
	} else {
		r.limit++
	}
}

func (r *limitRule) lower(by float64) { r.limit = max(r.limit-by, minLimit) }

// timedOut notes that the attempt of that number got no answer. deadline is that of its call, if
// that ended the attempt, and otherwise zero. timedOut reports whether the limit can cure such
// timeouts, by falling or by letting the backlog drain.
func (r *limitRule) timedOut(now time.Time, number uint64, deadline time.Time) (curable bool) {
	r.neededAt = now
	completesRun := r.countTimeout(deadline)
	mayTurnOn := !r.isOn() && !r.hasGivenUp()
	if mayTurnOn && r.timeoutsInARow >= convincingRun {
		r.turnOn(now)
	}
	if !r.isOn() {
		r.trial.score--
		return false
	}
	if number == unnumbered {
		r.backlog++
		return true
	}

	isExcused := r.backlog > 0
	if isExcused {
		r.backlog--
		r.trial.score++
	} else {
		r.trial.score--
	}

	if !r.wasQueued(number) {
		r.tooHigh = 0 // some requests simply hang here, so the earlier run of timeouts may have been chance
		return isExcused
	}
	if r.limit <= minLimit {
		return isExcused
	}
	if completesRun {
		r.tooHigh = r.limit
	}
	r.lower(1)
	return true
}

// countTimeout adds a timeout to the run, and reports whether the run has just become convincing.
//
// The slowest calls of a fan-out time out together, after all the others have been answered. That is no
// sign of a queue, so timeouts at one and the same deadline count once.
func (r *limitRule) countTimeout(deadline time.Time) (completesRun bool) {
	if !deadline.IsZero() && deadline.Equal(r.lastDeadline) {
		return false
	}
	r.lastDeadline = deadline
	r.timeoutsInARow++
	return r.timeoutsInARow == convincingRun
}

func (r *limitRule) turnOn(now time.Time) {
	r.limit, r.turnedOnAt = minLimit, now
	r.tooHigh, r.backlog, r.baseline = 0, 0, 0
	r.trial = trial{start: now}
}

// review turns the limit off if it is no longer needed, or does not help.
func (r *limitRule) review(now time.Time, callsWait bool) {
	if callsWait {
		r.neededAt = now
	}
	r.trial.review(now, callsWait)
	if r.hasGivenUp() || now.Sub(r.neededAt) > quietTime {
		r.limit = 0
	}
}
