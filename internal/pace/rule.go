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

	// tolerance is the throttles for each accepted attempt at which the rate stays level.
	tolerance = 0.07

	// Levels of a rule's pressure. It starts where one throttle makes it overloaded.
	calm          = 0.15
	startPressure = 0.3
	overloaded    = 0.35

	// headroom is how many times the actual traffic the rate may grow to.
	headroom = 4

	// maxProbeGap is the longest gap that a closed dependency or its hint can cause.
	maxProbeGap = time.Second

	// Pacing may end after quietTime without a throttle, or quietGaps if they take longer.
	quietTime = 10 * time.Second
	quietGaps = 20
)

// A rule finds the rate that a dependency accepts. It does no I/O, and is handed the time.
//
// A throttle lowers the rate by one step, and an accepted attempt raises it by 7% of a step.
// The rate so settles just above the limit, where about one attempt in 15 is throttled, and
// follows the limit when that moves. Nothing in this depends on the unit of time, so it works
// alike at 1/s and at 10,000/s. Four things are added to it:
//
//   - A streak of accepted attempts that is far longer than usual raises the rate by whole
//     steps. That finds the limit at the start, and after it has risen.
//   - Throttles in a row mean that the dependency is closed; see [closure].
//   - A call that is throttled again and again while others pass has a limit of its own, as
//     one tenant may. It does not slow the others; see [rule.singlesOut].
//   - Throttles that slowing down does not lessen are put up with; see [trend].
type rule struct {
	rate float64

	// Attempts are numbered from 1 as they are sent. Those up to base were sent before pacing began.
	base, sent uint64
	sentAt     time.Time
	spacing    float64 // mean seconds between attempts as they are really sent
	lag        float64 // mean number of attempts that are sent while one awaits its answer

	// The answers to attempts that were under way when pacing began.
	earlyAccepted, earlyThrottled float64

	accepted    uint64
	streak      float64 // attempts accepted since the last throttle
	usualStreak float64 // the longest of late
	throttledAt time.Time

	// pressure is the recent share of calls whose first paced attempt was throttled.
	pressure float64

	closure   closure
	closedFor time.Duration // by all the closures that have ended
	trend     trend
}

// start begins afresh, at a first throttle.
func (r *rule) start(now time.Time) {
	*r = rule{
		rate: startRate, base: r.sent, sent: r.sent, sentAt: now, accepted: r.accepted, closedFor: r.closedFor,
		pressure: startPressure, closure: closure{floor: startRate / 20},
	}
}

// step is the change in the rate's logarithm for one throttle. Answers come late, so all that
// are under way must together move the rate by less than it is wrong, or it would swing.
func step(lag float64) float64 { return 1 / (10 + 2*lag) }

// blend moves a running mean towards a sample.
func blend(mean, sample, weight float64) float64 { return mean + (sample-mean)*weight }

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// openGap is the time between attempts while the dependency is not closed.
func (r *rule) openGap() time.Duration { return seconds(1 / r.rate) }

// gap is the time from an attempt that was sent at last to the next.
func (r *rule) gap(last time.Time) time.Duration { return max(r.openGap(), r.closure.gap(last)) }

func (r *rule) closed() bool { return r.closure.gap(r.sentAt) > r.openGap() }

// roundTrip estimates from above how long an attempt takes.
func (r *rule) roundTrip() time.Duration { return seconds((r.lag + 1) * r.spacing) }

// excess is the rate as a multiple of the actual traffic.
func (r *rule) excess() float64 { return r.rate * r.spacing }

// needless reports whether throttles have stopped, and the rate holds nobody back.
func (r *rule) needless(now time.Time) bool {
	quiet := max(quietTime, quietGaps*r.openGap())
	return now.Sub(r.throttledAt) >= quiet && now.After(r.closure.hintEnd) &&
		(r.excess() >= headroom/2 || now.Sub(r.sentAt) >= quiet)
}

// send notes that an attempt goes, and returns its number.
func (r *rule) send(now time.Time) uint64 {
	if !r.closed() {
		// One long lull must not pass for the spacing of the traffic around it.
		interval := min(now.Sub(r.sentAt).Seconds(), 2*headroom/r.rate)
		r.spacing = blend(r.spacing, interval, step(r.lag))
	}
	r.sentAt = now
	r.sent++
	return r.sent
}

// accept notes that c's attempt was not throttled.
func (r *rule) accept(c *Call) {
	r.accepted++
	r.closedFor += r.closure.open(r.rate)
	if c.attempt <= r.base {
		// The more the dependency took of the unpaced traffic, the higher the rate starts.
		r.rate *= 1 + 1/(10+r.earlyAccepted)
		r.earlyAccepted++
		return
	}
	if !r.weigh(c, 0) {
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

// throttle notes that c's attempt was throttled, with the server's hint if that is above 0.
func (r *rule) throttle(now time.Time, c *Call, hint time.Duration) {
	r.throttledAt = now
	if c.since.IsZero() {
		c.since, c.closedBefore = now, r.closedFor
	}
	if c.attempt <= r.base {
		// All of a cold start's workers may be throttled at once, so each counts for little.
		r.rate /= 1 + 1/(200+r.earlyThrottled)
		r.earlyThrottled++
		return
	}
	counts := r.weigh(c, 1)
	c.throttles++
	if !counts && r.singlesOut(c) {
		c.singledOut = true
		r.raise(c.lowered)
	}
	c.acceptedBefore = r.accepted
	if !counts {
		return
	}

	r.closure.extend(now, hint)
	r.usualStreak = max(r.streak, r.usualStreak-r.streak/5)
	r.streak = 0
	r.lag = blend(r.lag, float64(r.sent-c.attempt), 0.1)

	// Above the actual traffic, lowering the rate changes nothing, so that part goes faster.
	lowered := r.rate * math.Exp(-step(r.lag)*min(max(r.excess(), 1), 3))
	lowered = min(max(lowered, r.closure.floor, minRate), r.rate)
	c.lowered += math.Log(r.rate / lowered)
	r.rate = r.trend.throttle(lowered)
}

// weigh reports whether the answer to c's attempt says something about the rate. A call's
// first paced attempt does. Later ones do only while many other calls are throttled too.
// throttled is 1 or 0.
func (r *rule) weigh(c *Call, throttled float64) bool {
	if c.throttles == 0 {
		r.pressure = blend(r.pressure, throttled, 0.125)
		return true
	}
	return !c.singledOut && r.pressure >= overloaded
}

// singlesOut reports whether c has just shown that its throttles are its own: it has had
// three, and another call was accepted between the last two. What it took off the rate is then put back.
func (r *rule) singlesOut(c *Call) bool {
	return !c.singledOut && c.throttles >= 3 && r.accepted > c.acceptedBefore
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

// A closure is a run of throttles with nothing accepted in between, as when a fixed window is
// used up, or during a blip. Attempts then go only as probes, ever further apart, and the first
// that is accepted brings back the rate. The run can at most halve that, however long it is.
type closure struct {
	throttles   int
	first, last time.Time
	hintEnd     time.Time
	floor       float64 // of the rate
}

func (c *closure) extend(now time.Time, hint time.Duration) {
	if c.throttles == 0 {
		c.first = now
	}
	c.throttles++
	c.last = now
	// A server may put a hint on every throttle, so one or two do not show that it is closed.
	if end := now.Add(hint); hint > 0 && c.throttles >= 3 && end.After(c.hintEnd) {
		c.hintEnd = end
	}
}

// open ends the run, and returns how long it was.
func (c *closure) open(rate float64) time.Duration {
	if c.throttles == 0 {
		return 0
	}
	length := c.last.Sub(c.first)
	*c = closure{floor: rate / 2}
	return length
}

// gap is the time from a probe that was sent at last to the next.
func (c *closure) gap(last time.Time) time.Duration {
	gap := c.last.Sub(c.first) / 2
	if c.hintEnd.After(last) {
		gap = max(gap, c.hintEnd.Sub(last))
	}
	return min(gap, maxProbeGap)
}
