package pace

import "time"

const (
	// maxProbeGap is the longest time between probes, whatever wait the server asks for.
	maxProbeGap = time.Second

	// hintsCountFrom is the throttle of a run from which the server's hints delay other calls. A server
	// may put a hint on every throttle, so one or two do not show that it accepts nothing.
	hintsCountFrom = 3
)

// A throttleRun is a series of throttles with no accepted attempt in between, as when a fixed window is
// used up. The longer it lasts, the further apart attempts are sent. The zero value is no run.
type throttleRun struct {
	throttles   int
	first, last time.Time // when the first and the latest throttle came
	hintEnd     time.Time // the end of the longest wait that the server has asked for

	// rateFloor is how low the run's throttles may take the rate: half of the rate at the end of the
	// previous run. A long run says no more about the dependency's limit than a short one does.
	rateFloor float64
}

// extend adds a throttle to the run. A hint above 0 is the wait that the server asked for.
func (r *throttleRun) extend(now time.Time, hint time.Duration) {
	if r.throttles == 0 {
		r.first = now
	}
	r.throttles++
	r.last = now

	if hint <= 0 || r.throttles < hintsCountFrom {
		return
	}
	if end := now.Add(hint); end.After(r.hintEnd) {
		r.hintEnd = end
	}
}

// length is the time from the run's first throttle to its latest.
func (r *throttleRun) length() time.Duration { return r.last.Sub(r.first) }

// end ends the run, if there is one. rate is the current rate.
func (r *throttleRun) end(rate float64) {
	if r.throttles > 0 {
		*r = throttleRun{rateFloor: rate / 2}
	}
}

// probeGap is the time from a probe that was sent at sentAt to the next probe.
func (r *throttleRun) probeGap(sentAt time.Time) time.Duration {
	gap := r.length() / 2
	if r.hintEnd.After(sentAt) {
		gap = max(gap, r.hintEnd.Sub(sentAt))
	}
	return min(gap, maxProbeGap)
}
