package pace

import "time"

// A Call is what a [Pacer] remembers of one call. The zero value is a new call.
type Call struct {
	// The attempt that is under way. Its number is 0 if it was not paced.
	number uint64
	sentAt time.Time

	// The throttles of the call's paced attempts.
	throttles      int
	loweredBy      float64 // how much they took off the rate's logarithm
	acceptedBefore uint64  // the rule's count of accepted attempts at the latest of them
	hasOwnLimit    bool    // they concern this call alone, so the rule ignores them

	firstThrottledAt time.Time
	behindOthers     time.Duration // spent in line since then, while other calls were accepted
}

// throttledFor returns the time since c was first throttled. It leaves out the waits in line during which other
// calls were accepted. Those waits can be long, and are no sign that c will never be accepted.
func (c *Call) throttledFor(now time.Time) time.Duration {
	if c.firstThrottledAt.IsZero() {
		return 0
	}
	return now.Sub(c.firstThrottledAt) - c.behindOthers
}
