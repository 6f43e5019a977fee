package retry

// A ticket numbers the attempts that begin while [gate.troubled] is set, from 1. Other attempts
// have 0.
type ticket uint64

// A drain recognizes a server that is shutting down: it refuses new requests, and finishes those
// that it has. Its last successes would otherwise hide that it is down. Slow successes among
// quick failures look much the same, so a drain also counts how many attempts have begun.
//
// A drain is suspected from a failure until an attempt that began after that failure succeeds.
type drain struct {
	suspected bool
	since     ticket // the last ticket that was given out before the suspicion began
	failed    uint64 // how many attempts with later tickets have failed
}

// addFailure notes a failure of attempt t. latest is the last ticket that has been given out.
func (d *drain) addFailure(t, latest ticket) {
	switch {
	case !d.suspected:
		*d = drain{suspected: true, since: latest}
	case t > d.since:
		d.failed++
	}
}

// addSuccess notes a success of attempt t, and reports whether that is only a leftover: it began
// before the failures did, and three in four of the attempts since then have failed.
func (d *drain) addSuccess(t, latest ticket) (leftover bool) {
	if t > d.since {
		d.suspected = false
	}
	return d.suspected && d.failed >= convincingRun && 4*d.failed >= 3*uint64(latest-d.since)
}
