package hold

// When failures are slow, new attempts dilute the failed share of a tally. So 20 failures among its
// first 32 attempts also count as most. That is well over half, since 32 are few.
const earliest, mostOfEarliest = 32, 20

// A tally counts the attempts that begin after a failure, until one of them succeeds. Failures often come
// back sooner than successes, so a run of failures proves little while most attempts are still under way.
type tally struct {
	open bool // none of its attempts has succeeded

	// The tally covers the tickets above after. Those up to highestEnded have had time to end.
	after, highestEnded Ticket

	failed, void   uint64
	earliestFailed int
}

// newTally opens a tally of the attempts whose tickets are above latest.
func newTally(latest Ticket) tally { return tally{open: true, after: latest, highestEnded: latest} }

// covers reports whether attempt t began after the failure that opened the tally.
func (c *tally) covers(t Ticket) bool { return t > c.after }

func (c *tally) addVoid(t Ticket) {
	if c.covers(t) {
		c.void++
		c.highestEnded = max(c.highestEnded, t)
	}
}

func (c *tally) addFailure(t Ticket) {
	if !c.covers(t) {
		return
	}
	c.failed++
	c.highestEnded = max(c.highestEnded, t)
	if t <= c.after+earliest {
		c.earliestFailed++
	}
}

// mostFailed reports whether most of the attempts have failed, or most of the earliest.
func (c *tally) mostFailed() bool { return c.failedAtLeast(0.5) || c.earliestFailed >= mostOfEarliest }

// failedAtLeast reports whether that share of the attempts have failed. Void ones are left out.
// It is true if there are none, as in a burst whose calls all began before the first failure.
func (c *tally) failedAtLeast(share float64) bool {
	attempts := uint64(c.highestEnded-c.after) - c.void
	return float64(c.failed) >= share*float64(attempts)
}
