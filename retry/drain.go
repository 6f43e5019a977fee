package retry

// A ticket numbers the attempts that begin while a gate is troubled, from 1. Any other has 0.
type ticket uint64

// A drain recognizes a server that is shutting down: it refuses new requests, and finishes those
// that it has. Its last successes would otherwise hide that it is down. Slow successes among
// quick failures look much the same, so a drain also counts how many attempts have begun.
//
// It starts at a failure, and ends when an attempt that began after that succeeds.
type drain struct {
	suspected bool
	since     ticket // the last one that was given out before it started
	failed    uint64 // of the attempts with later tickets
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
