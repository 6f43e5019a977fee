package pace

import (
	"math"
	"time"
)

const (
	// Rates are in attempts a second.
	startRate = 100
	minRate   = 1.0 / 60
	maxRate   = 1e7

	// baseTolerance is the number of throttles for each accepted attempt at which the rate stays level.
	baseTolerance = 0.07

	// These are levels of [rateRule.throttledShare]. It starts so high that one throttle takes it to
	// overloadedShare.
	calmShare       = 0.15
	startShare      = 0.3
	overloadedShare = 0.35

	// maxHeadroom is how many times the actual traffic the rate may grow to.
	maxHeadroom = 4

	// Pacing may end after quietTime without a throttle, or after quietGaps gaps between
	// attempts or two latencies if those take longer. The adaptive limit ends after quietTime too.
	quietTime = 10 * time.Second
	quietGaps = 20

	// unknownLatency stands in for the latency until an attempt has been accepted.
	unknownLatency = 30 * time.Second
)

// A rateRule finds the rate that a dependency accepts.
//
// A throttle lowers the rate by one [step], and an accepted attempt raises it by 7% of a step.
// The rate therefore settles just above the limit, where about one attempt in 15 is throttled,
// and follows the limit when that moves. Steps are ratios and are counted in attempts, so the
// rule works alike at 1/s and at 10,000/s. Four things are added to it:
//
//   - A streak of accepted attempts that is far longer than usual raises the rate by whole
//     steps. That finds the limit at the start, and after it has risen.
//   - While every attempt is throttled, only probes are sent; see [throttleRun].
//   - A call that is throttled again and again while others pass has a limit of its own, as
//     one tenant may. It does not slow the others; see [rateRule.movesRate] and [rateRule.noteOwnLimit].
//   - Throttles that do not become rarer at a lower rate are ignored; see [noiseFilter].
type rateRule struct {
	rate float64

	// Paced attempts are numbered from 1 as they are sent.
	lastSent    uint64
	lastSentAt  time.Time
	lastUnpaced uint64 // attempts up to this number were sent before the rule last started

	// Running means of the paced attempts.
	spacing float64 // seconds from one to the next, as they are really sent
	lag     float64 // how many more are sent while one awaits its answer
	latency latency // of those that are accepted

	// The answers to the attempts that were under way when pacing began.
	unpacedAccepted, unpacedThrottled float64

	accepted    uint64  // attempts, in all
	streak      float64 // attempts accepted since the last throttle
	usualStreak float64 // the longest recent streak
	throttledAt time.Time

	longestThrottled time.Duration // the longest that any call was throttled before it was accepted

	// throttledShare is the recent share of calls whose first paced attempt was throttled.
	throttledShare float64

	run   throttleRun
	noise noiseFilter
}

// start begins afresh, at a first throttle. The running totals are kept, since calls hold
// earlier values of them.
func (r *rateRule) start(now time.Time) {
	*r = rateRule{
		rate:           startRate,
		lastSent:       r.lastSent,
		lastSentAt:     now,
		lastUnpaced:    r.lastSent,
		accepted:       r.accepted,
		throttledShare: startShare,
		run:            throttleRun{rateFloor: startRate / 20},
	}
}

// step is the change in the rate's logarithm for one throttle: about 10% of the rate if answers
// come at once. With a lag, that many more attempts are throttled before a change can show. The
// step shrinks with the lag, so that all those throttles together do not overcorrect.
func step(lag float64) float64 { return 1 / (10 + 2*lag) }

// blend moves a running mean towards a sample.
func blend(mean, sample, weight float64) float64 { return mean + (sample-mean)*weight }

// pacingGap is the time between attempts that the rate alone asks for.
func (r *rateRule) pacingGap() time.Duration { return time.Duration(1 / r.rate * float64(time.Second)) }

// gapAfter is the time from an attempt that was sent at sentAt to the next attempt.
func (r *rateRule) gapAfter(sentAt time.Time) time.Duration {
	return max(r.pacingGap(), r.run.probeGap(sentAt))
}

// isProbing reports whether a run of throttles holds attempts further apart than the rate does.
func (r *rateRule) isProbing() bool { return r.run.probeGap(r.lastSentAt) > r.pacingGap() }

// headroom is the rate as a multiple of the actual traffic.
func (r *rateRule) headroom() float64 { return r.rate * r.spacing }

// canStop reports whether pacing can end: throttles have stopped, and the rate holds nobody back.
func (r *rateRule) canStop(now time.Time) bool {
	// Under a limit on concurrency, the next throttle may not come until a slow call has ended.
	latency := r.latency.mean
	if !r.latency.known() {
		latency = unknownLatency
	}
	quiet := max(quietTime, quietGaps*r.pacingGap(), 2*latency)

	throttlesHaveStopped := now.Sub(r.throttledAt) >= quiet && now.After(r.run.hintEnd)
	if !throttlesHaveStopped {
		return false
	}
	isFarAboveTraffic := r.headroom() >= maxHeadroom/2
	hasNoTraffic := now.Sub(r.lastSentAt) >= quiet
	return isFarAboveTraffic || hasNoTraffic
}

// send notes that an attempt is sent, and returns its number.
func (r *rateRule) send(now time.Time) (number uint64) {
	if !r.isProbing() {
		// The cap keeps one long pause from making busy traffic look sparse.
		interval := min(now.Sub(r.lastSentAt).Seconds(), 2*maxHeadroom/r.rate)
		r.spacing = blend(r.spacing, interval, step(r.lag))
	}
	r.lastSentAt = now
	r.lastSent++
	return r.lastSent
}

// wasPaced reports whether c's attempt was sent at this rule's rate.
func (r *rateRule) wasPaced(c *Call) bool { return c.number > r.lastUnpaced }

// lagOf returns how many attempts have been sent since c's.
func (r *rateRule) lagOf(c *Call) float64 { return float64(r.lastSent - c.number) }

// accept notes that the dependency had room for c's attempt.
func (r *rateRule) accept(now time.Time, c *Call) {
	r.accepted++
	r.longestThrottled = max(r.longestThrottled, c.throttledFor(now))
	r.run.end(r.rate)
	if !r.wasPaced(c) {
		// The more the dependency took of the unpaced traffic, the higher the rate starts.
		r.rate *= 1 + 1/(10+r.unpacedAccepted)
		r.unpacedAccepted++
		return
	}
	r.latency.note(now.Sub(c.sentAt))
	r.updateThrottledShare(c, 0)
	if !r.movesRate(c) {
		return
	}

	lag := r.lagOf(c)
	r.lag = blend(r.lag, lag, 0.1)
	r.streak++
	r.noise.accept(r.rate, step(r.lag))
	if isFarBelowLimit := r.streak > 2*r.usualStreak; isFarBelowLimit {
		r.raise(step(lag))
	} else {
		r.raise(step(r.lag) * r.noise.tolerance(r.rate))
	}
}

// fail notes that c's attempt ended in a way that says nothing about the limit. If such a failure raised
// the rate, a short outage would have every waiting call sent into it. Once throttles have
// stopped, it does raise the rate, so that pacing ends in a long outage too.
func (r *rateRule) fail(now time.Time, c *Call) {
	if now.Sub(r.throttledAt) >= quietTime {
		r.accept(now, c)
	}
}

// throttle notes that c's attempt was throttled. A hint above 0 is the wait that the server asked for.
func (r *rateRule) throttle(now time.Time, c *Call, hint time.Duration) {
	r.throttledAt = now
	if c.firstThrottledAt.IsZero() {
		c.firstThrottledAt = now
	}
	if !r.wasPaced(c) {
		// All of a cold start's workers may be throttled at once, so each counts for little.
		// The first 600 together take the rate down to a quarter, and the rest are ignored.
		if r.unpacedThrottled < 600 {
			r.rate /= 1 + 1/(200+r.unpacedThrottled)
			r.unpacedThrottled++
		}
		return
	}

	r.updateThrottledShare(c, 1)
	othersPassedMeanwhile := r.accepted > c.acceptedBefore
	switch {
	case r.movesRate(c):
		r.run.extend(now, hint)
		r.endStreak()
		r.lower(c)
	case c.throttles >= 2 && othersPassedMeanwhile:
		r.noteOwnLimit(c)
	}
	c.throttles++
	c.acceptedBefore = r.accepted
}

// updateThrottledShare takes in the answer to c's attempt, if that was its first paced one. sample
// is 1 for a throttle, and otherwise 0.
func (r *rateRule) updateThrottledShare(c *Call, sample float64) {
	if c.throttles == 0 {
		r.throttledShare = blend(r.throttledShare, sample, 0.125)
	}
}

// movesRate reports whether the answer to c's attempt may move the rate. The answer to a call's
// first paced attempt always may. Later attempts may belong to a call that is always throttled, so
// they count only while many new calls are throttled too.
func (r *rateRule) movesRate(c *Call) bool {
	if c.throttles == 0 {
		return true
	}
	return !c.hasOwnLimit && r.throttledShare >= overloadedShare
}

// noteOwnLimit is for a call that has been throttled three times or more, although another call was accepted
// between the last two. Its throttles concern it alone, so what they took off the rate is put back.
func (r *rateRule) noteOwnLimit(c *Call) {
	if !c.hasOwnLimit {
		c.hasOwnLimit = true
		r.raise(c.loweredBy)
	}
}

// endStreak ends a streak of accepted attempts. usualStreak jumps up to a long one, and slowly
// falls after short ones.
func (r *rateRule) endStreak() {
	r.usualStreak = max(r.streak, r.usualStreak-r.streak/5)
	r.streak = 0
}

// lower takes a step off the rate, for the throttle of c's attempt.
func (r *rateRule) lower(c *Call) {
	// Probing all but stops the sending, so the answers that are still to come seem to have little
	// lag. Believing that would make the steps far too large.
	if lag := r.lagOf(c); lag > r.lag || !r.isProbing() {
		r.lag = blend(r.lag, lag, 0.1)
	}
	// While the rate is above the actual traffic, lowering it has no effect, so it takes up to three steps.
	steps := min(max(r.headroom(), 1), 3)
	lowered := r.rate * math.Exp(-steps*step(r.lag))
	lowered = max(lowered, r.run.rateFloor, minRate)
	lowered = min(lowered, r.rate) // a floor must not raise the rate

	c.loweredBy += math.Log(r.rate / lowered)
	r.rate = r.noise.throttle(lowered, r.run.throttles)
}

// raise adds to the rate's logarithm, unless the rate is already far above the traffic.
func (r *rateRule) raise(by float64) {
	if r.headroom() < maxHeadroom {
		r.rate = min(r.rate*math.Exp(by), maxRate)
	}
	if r.throttledShare < calmShare {
		r.noise.noteCalmRate(r.rate)
	}
}
