package pace

import "time"

// maxProbeGap is the longest gap between attempts that a closure or its hint can cause.
const maxProbeGap = time.Second

// A closure is a run of throttles with nothing accepted in between, as when a fixed window is
// used up, or during a blip. Attempts are then sent only as probes, ever further apart, and the
// first that is accepted ends the closure.
type closure struct {
	throttles   int
	first, last time.Time // of the throttles
	hintEnd     time.Time // until when the server has asked for a wait

	// floor is how low the run's throttles may take the rate: half of the rate at the end of the
	// previous run. A long closure says no more about the limit than a short one does.
	floor float64
}

// extend adds a throttle to the run.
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

// length is the time from the run's first throttle to its latest.
func (c *closure) length() time.Duration { return c.last.Sub(c.first) }

// end ends the run, if there is one.
func (c *closure) end(rate float64) {
	if c.throttles > 0 {
		*c = closure{floor: rate / 2}
	}
}

// gap is the time from a probe that was sent at last to the next.
func (c *closure) gap(last time.Time) time.Duration {
	gap := c.length() / 2
	if c.hintEnd.After(last) {
		gap = max(gap, c.hintEnd.Sub(last))
	}
	return min(gap, maxProbeGap)
}
