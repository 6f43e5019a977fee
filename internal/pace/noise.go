package pace

const (
	// deepFall is the factor by which the rate must fall, without curing the throttles, before they count
	// as noise. A larger factor would lose calls whenever throttles are noise. A smaller one would cost
	// requests when retryers share a limit, since their rates drift apart by chance.
	deepFall = 5

	// longRun is a number of throttles in a row that noise seldom causes.
	longRun = 8
)

// A noiseFilter keeps the rate from sinking for ever when throttles are noise: they come at random, or
// because other clients use up the limit.
//
// Suppose that a client has a limit to itself, and most of its attempts are accepted. Its rate is then less
// than twice the limit, so the throttles must stop before the rate has fallen much further. If the rate does
// fall much further, slowing down does not help. The filter then puts the rate halfway back, and
// tolerates that share of throttles for a while.
type noiseFilter struct {
	meanRate float64 // over some hundreds of attempts
	noise    float64 // throttles for each accepted attempt that the rate has not caused

	// The fall that is being watched: the rate at which it began, and the answers since.
	peak                float64
	accepted, throttled float64
}

// tolerance returns the number of throttles for each accepted attempt at which the rate stays level.
func (f *noiseFilter) tolerance(rate float64) float64 {
	// Of the retryers that share a limit, one that chance has pushed below its mean must gain on the
	// others, or it would starve. So it tolerates up to twice as many throttles.
	boost := min(max(f.meanRate/rate, 1), 2)
	return baseTolerance*boost + f.noise
}

// accept notes an accepted attempt. The mean follows the rate, and the noise slowly fades.
func (f *noiseFilter) accept(rate, step float64) {
	f.accepted++
	f.meanRate = blend(f.meanRate, rate, step/20)
	f.noise = blend(f.noise, 0, step/500)
}

// noteCalmRate notes a rate at which few attempts are throttled. A fall is measured from the highest such rate.
func (f *noiseFilter) noteCalmRate(rate float64) {
	if rate > f.peak {
		f.watchFrom(rate)
	}
}

// throttle notes a throttle that has lowered the rate to rate, and returns the rate to go on with.
// inARow is the length of the run of throttles so far.
func (f *noiseFilter) throttle(rate float64, inARow int) float64 {
	f.throttled++
	switch {
	case inARow >= longRun:
		// A fixed window is used up. Such a limit accepts most attempts at any rate, so the fall proves nothing.
		f.watchFrom(rate)
	case rate >= f.peak/2:
		// It is too early to tell.
	case f.accepted <= f.throttled:
		// Most attempts were throttled, so the peak was far above a real limit.
		f.watchFrom(rate)
	case rate < f.peak/deepFall:
		// A real limit would have stopped the fall by now.
		f.noise = f.throttled / f.accepted
		rate *= deepFall / 2.0
		f.watchFrom(rate)
	}
	return rate
}

// watchFrom begins to watch a new fall, from peak.
func (f *noiseFilter) watchFrom(peak float64) {
	f.peak, f.accepted, f.throttled = peak, 0, 0
}
