package retry

import (
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

// backoff draws the wait after the given attempt. left is the time to the call's deadline.
// The wait is usable even with an error.
func (o *StandardOptions) backoff(attempt int, res *result, left time.Duration) (d time.Duration, err error) {
	if o.Backoff != nil {
		d, err = o.Backoff.BackoffDelay(attempt, res.err)
		if err == nil {
			return max(d, 0), nil
		}
	}
	// A long random draw should not cost a call its retry, so the range shrinks to half of the time
	// left. It shrinks by at most maxShrink, or retries would come ever faster near the deadline.
	const maxShrink = 8
	ceiling := o.ceiling(attempt, res.class())
	if res.waived { // pacing spares the server, so a long backoff would only idle the caller
		ceiling = min(ceiling, o.ceiling(attempt, Transient))
	}
	if left != pause.NoDeadline {
		ceiling = max(min(ceiling, left/2), ceiling/maxShrink)
	}
	return pause.Jitter(ceiling), err
}

// ceiling returns min(base × 2^(attempt-1), MaxBackoff).
func (o *StandardOptions) ceiling(attempt int, class Class) time.Duration {
	base, doublings := o.BaseDelay, max(attempt, 1)-1
	if class == Throttle {
		base = o.ThrottleBaseDelay
	}
	if base > o.MaxBackoff>>doublings {
		return o.MaxBackoff
	}
	return base << doublings
}

// spreadHint adds up to a fifth to a server's hint, so that callers who were all given the same one
// do not all come back at once. It adds at most half of the time between the hint and the deadline.
func spreadHint(hint, left time.Duration) time.Duration {
	return hint + pause.Jitter(min(hint/5, (max(left, 0)-hint)/2))
}

// afterQueueing returns what is left of a backoff when its retry has queued for tokens.
// The time in the queue is subtracted, or retries in long backoffs would keep the few tokens that
// the whole queue needs. A first retry's backoff always remains: tokens come when another
// call has just used up the server's room, which is the worst moment to send.
func (o *StandardOptions) afterQueueing(backoff, queued time.Duration, attempt int, class Class) time.Duration {
	growth := max(o.ceiling(attempt, class)/max(o.ceiling(1, class), 1), 1)
	return max(backoff-queued, backoff/growth)
}
