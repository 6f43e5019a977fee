package hold

// When failures are slow, new attempts dilute the failed share of a tally. So mostOfEarliest
// failures among its first earliest attempts also count as most. That is well over half, since they are few.
const earliest, mostOfEarliest = 32, 20

// A tally counts the attempts that begin after a failure, until one of them succeeds. Failures often come
// back sooner than successes, so a run of failures proves little while most attempts are still under way.
type tally struct {
	open bool // none of its attempts has succeeded

	// The tally covers the tickets above after, up to until, which is the highest that has ended.
	after, until Ticket

	failed, void   uint64
	earliestFailed int
}

// newTally opens a tally of the attempts whose tickets are above latest.
func newTally(latest Ticket) tally { return tally{open: true, after: latest, until: latest} }

// covers reports whether attempt t began after the failure that opened the tally.
func (c *tally) covers(t Ticket) bool { return t > c.after }

func (c *tally) addVoid(t Ticket) {
	if c.covers(t) {
		c.void++
		c.until = max(c.until, t)
	}
}

func (c *tally) addFailure(t Ticket) {
	if !c.covers(t) {
		return
	}
	c.failed++
	c.until = max(c.until, t)
	if t <= c.after+earliest {
		c.earliestFailed++
	}
}

// mostFailed reports whether most of the attempts have failed, or most of the earliest.
func (c *tally) mostFailed() bool { return c.failedAtLeast(0.5) || c.earliestFailed >= mostOfEarliest }

// failedAtLeast reports whether that share of the attempts have failed. Void ones are left out.
func (c *tally) failedAtLeast(share float64) bool {
	attempts := uint64(c.until-c.after) - c.void
	return float64(c.failed) >= share*float64(attempts)
}
