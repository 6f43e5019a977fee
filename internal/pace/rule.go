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

	// tolerance is the number of throttles for each accepted attempt at which the rate stays level.
	tolerance = 0.07

	// These are levels of [rule.pressure]. Pressure starts so high that one throttle takes it to
	// overloaded.
	calm          = 0.15
	startPressure = 0.3
	overloaded    = 0.35

	// headroom is how many times the actual traffic the rate may grow to.
	headroom = 4

	// Pacing may end after quietTime without a throttle, or after quietGaps gaps between
	// attempts or two latencies if those take longer.
	quietTime = 10 * time.Second
	quietGaps = 20

	// unknownLatency stands in for the latency until an attempt has been accepted.
	unknownLatency = 30 * time.Second
)

// A rule finds the rate that a dependency accepts. It does no I/O, and is handed the time.
//
// A throttle lowers the rate by one [step], and an accepted attempt raises it by 7% of a step.
// The rate therefore settles just above the limit, where about one attempt in 15 is throttled,
// and follows the limit when that moves. Steps are ratios and are counted in attempts, so the
// rule works alike at 1/s and at 10,000/s. Four things are added to it:
//
//   - A streak of accepted attempts that is far longer than usual raises the rate by whole
//     steps. That finds the limit at the start, and after it has risen.
//   - Throttles in a row mean that the dependency is closed; see [closure].
//   - A call that is throttled again and again while others pass has a limit of its own, as
//     one tenant may. It does not slow the others; see [rule.counts] and [rule.singleOut].
//   - Throttles that do not become rarer at a lower rate are ignored; see [trend].
type rule struct {
	rate float64

	// Attempts are numbered from 1 as they are sent. Those up to base were sent before pacing began.
	base, sent uint64
	sentAt     time.Time

	// Running means of the paced attempts.
	spacing float64 // seconds from one to the next, as they are really sent
	lag     float64 // how many more are sent while one awaits its answer
	latency latency // of those that are accepted

	// The answers to attempts that were under way when pacing began.
	earlyAccepted, earlyThrottled float64

	accepted    uint64  // attempts, in all
	streak      float64 // attempts accepted since the last throttle
	usualStreak float64 // the longest recent streak
	throttledAt time.Time

	longestThrottled time.Duration // that a call was, before it was accepted

	// pressure is the recent share of calls whose first paced attempt was throttled.
	pressure float64

	closure closure
	trend   trend
}

// start begins afresh, at a first throttle. The running totals are kept, since calls hold
// earlier values of them.
func (r *rule) start(now time.Time) {
	*r = rule{
		rate: startRate, base: r.sent, sent: r.sent, sentAt: now, accepted: r.accepted,
		pressure: startPressure, closure: closure{floor: startRate / 20},
	}
}

// step is the change in the rate's logarithm for one throttle: about 10% of the rate if answers
// come at once. With a lag, that many more attempts are throttled before a change can show. The
// step shrinks with the lag, so that all of them together do not overcorrect.
func step(lag float64) float64 { return 1 / (10 + 2*lag) }

// blend moves a running mean towards a sample.
func blend(mean, sample, weight float64) float64 { return mean + (sample-mean)*weight }

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// openGap is the time between attempts while the dependency is not closed.
func (r *rule) openGap() time.Duration { return seconds(1 / r.rate) }

// gap is the time from an attempt that was sent at last to the next.
func (r *rule) gap(last time.Time) time.Duration { return max(r.openGap(), r.closure.gap(last)) }

// closed reports whether a closure holds attempts further apart than the rate does.
func (r *rule) closed() bool { return r.closure.gap(r.sentAt) > r.openGap() }

// excess is the rate as a multiple of the actual traffic.
func (r *rule) excess() float64 { return r.rate * r.spacing }

// needless reports whether pacing can end: throttles have stopped, and the rate holds nobody back.
func (r *rule) needless(now time.Time) bool {
	// Under a limit on concurrency, the next throttle may not come until a slow call has ended.
	latency := r.latency.mean
	if !r.latency.known() {
		latency = unknownLatency
	}
	quiet := max(quietTime, quietGaps*r.openGap(), 2*latency)
	return now.Sub(r.throttledAt) >= quiet && now.After(r.closure.hintEnd) &&
		(r.excess() >= headroom/2 || now.Sub(r.sentAt) >= quiet)
}

// send notes that an attempt is sent, and returns its number.
func (r *rule) send(now time.Time) uint64 {
	if !r.closed() {
		// The cap keeps one long pause from making busy traffic look sparse.
		interval := min(now.Sub(r.sentAt).Seconds(), 2*headroom/r.rate)
		r.spacing = blend(r.spacing, interval, step(r.lag))
	}
	r.sentAt = now
	r.sent++
	return r.sent
}

// accept notes that the dependency had room for c's attempt.
func (r *rule) accept(now time.Time, c *Call) {
	r.accepted++
	r.longestThrottled = max(r.longestThrottled, c.throttledFor(now))
	r.closure.end(r.rate)
	if c.attempt <= r.base {
		// The more the dependency took of the unpaced traffic, the higher the rate starts.
		r.rate *= 1 + 1/(10+r.earlyAccepted)
		r.earlyAccepted++
		return
	}
	r.latency.note(now.Sub(c.sentAt))
	r.notePressure(c, 0)
	if !r.counts(c) {
		return
	}
	lag := float64(r.sent - c.attempt)
	r.lag = blend(r.lag, lag, 0.1)
	r.streak++
	r.trend.accept(r.rate, step(r.lag))
	if r.streak > 2*r.usualStreak {
		r.raise(step(lag))
	} else {
		r.raise(step(r.lag) * r.trend.tolerance(r.rate))
	}
}

// fail notes that c's attempt ended in a way that says nothing about the limit. If that raised
// the rate, a short outage would have every waiting call sent into it. Once throttles have
// stopped it does raise the rate, so that pacing ends in a long outage too.
func (r *rule) fail(now time.Time, c *Call) {
	if now.Sub(r.throttledAt) >= quietTime {
		r.accept(now, c)
	}
}

// throttle notes that c's attempt was throttled, with the server's hint if that is above 0.
func (r *rule) throttle(now time.Time, c *Call, hint time.Duration) {
	r.throttledAt = now
	if c.firstThrottle.IsZero() {
		c.firstThrottle = now
	}
	if c.attempt <= r.base {
		// All of a cold start's workers may be throttled at once, so each counts for little.
		// Together they take the rate down to a quarter at most.
		if r.earlyThrottled < 600 {
			r.rate /= 1 + 1/(200+r.earlyThrottled)
			r.earlyThrottled++
		}
		return
	}
	r.notePressure(c, 1)
	if r.counts(c) {
		r.closure.extend(now, hint)
		r.endStreak()
		r.lower(c)
	} else if c.throttles >= 2 && r.accepted > c.acceptedBefore {
		r.singleOut(c)
	}
	c.throttles++
	c.acceptedBefore = r.accepted
}

// notePressure takes in the answer to c's attempt, if that was its first paced one. throttled is 1 or 0.
func (r *rule) notePressure(c *Call, throttled float64) {
	if c.throttles == 0 {
		r.pressure = blend(r.pressure, throttled, 0.125)
	}
}

// counts reports whether the answer to c's attempt may move the rate. The answer to a call's
// first paced attempt always may. Later attempts may belong to a call that is always throttled, so
// they count only while many new calls are throttled too.
func (r *rule) counts(c *Call) bool {
	return c.throttles == 0 || !c.singledOut && r.pressure >= overloaded
}

// singleOut is for a call that has been throttled three times or more, although another was
// accepted between the last two. Its throttles are its own, so what they took off the rate is put back.
func (r *rule) singleOut(c *Call) {
	if !c.singledOut {
		r.raise(c.lowered)
	}
	c.singledOut = true
}

func (r *rule) endStreak() {
	r.usualStreak = max(r.streak, r.usualStreak-r.streak/5)
	r.streak = 0
}

// lower takes a step off the rate, for the throttle of c's attempt.
func (r *rule) lower(c *Call) {
	// A closure stops the sending, so the answers that are still to come seem to have little
	// lag. Believing that would make the steps far too large.
	if lag := float64(r.sent - c.attempt); lag > r.lag || !r.closed() {
		r.lag = blend(r.lag, lag, 0.1)
	}
	// While the rate is above the actual traffic, lowering it has no effect, so it takes up to three steps.
	steps := min(max(r.excess(), 1), 3)
	lowered := r.rate * math.Exp(-steps*step(r.lag))
	lowered = min(max(lowered, r.closure.floor, minRate), r.rate)
	c.lowered += math.Log(r.rate / lowered)
	r.rate = r.trend.throttle(lowered, r.closure.throttles)
}

// raise adds to the rate's logarithm, unless the rate is already far above the traffic.
func (r *rule) raise(by float64) {
	if r.excess() < headroom {
		r.rate = min(r.rate*math.Exp(by), maxRate)
	}
	if r.pressure < calm {
		r.trend.rise(r.rate)
	}
}
