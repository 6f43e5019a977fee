package retry

import (
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

// A BackoffDelayer chooses the wait before a retry. It is the AWS SDK's interface
// of the same name.
type BackoffDelayer interface {
	// BackoffDelay returns the wait after the given attempt, counted from 1,
	// failed with err. An error stops the call with [AttemptsSpent], except under
	// the AWS SDK without [Standard.Attach], where the usual wait applies.
	BackoffDelay(attempt int, err error) (time.Duration, error)
}

// backoff draws the wait after the given attempt. left is the time to the call's deadline.
// The wait is usable even with an error.
func (r *Standard) backoff(attempt int, f *failure, left time.Duration) (d time.Duration, err error) {
	if r.opts.Backoff != nil {
		d, err = r.opts.Backoff.BackoffDelay(attempt, f.err)
		if err == nil {
			return max(d, 0), nil
		}
	}
	// A long random draw should not cost a call its retry, so the range shrinks to half of the time
	// left. It shrinks by at most maxShrink, or retries would come ever faster near the deadline.
	const maxShrink = 8
	ceiling := r.ceiling(attempt, f.class)
	if f.waived { // pacing spares the server, so a long backoff would only idle the caller
		ceiling = min(ceiling, r.ceiling(attempt, Transient))
	}
	if left != pause.NoDeadline {
		ceiling = max(min(ceiling, left/2), ceiling/maxShrink)
	}
	return pause.Jitter(ceiling), err
}

// ceiling returns min(base × 2^(attempt-1), MaxBackoff).
func (r *Standard) ceiling(attempt int, class Class) time.Duration {
	base, doublings := r.opts.BaseDelay, max(attempt, 1)-1
	if class == Throttle {
		base = r.opts.ThrottleBaseDelay
	}
	if base > r.opts.MaxBackoff>>doublings {
		return r.opts.MaxBackoff
	}
	return base << doublings
}

// spreadHint adds up to a fifth to a server's hint, so that callers who were all given
// the same one do not all come back at once. The result stays within MaxHint, and adds at most
// half of the time between the hint and the deadline.
func (r *Standard) spreadHint(hint, left time.Duration) time.Duration {
	hint = min(hint, r.opts.MaxHint)
	return hint + pause.Jitter(min(hint/5, r.opts.MaxHint-hint, (max(left, 0)-hint)/2))
}

// afterQueueing returns what is left of a backoff when its retry has queued for tokens.
// The time in the queue is subtracted, or retries in long backoffs would keep the few tokens that
// the whole queue needs. A first retry's backoff always remains: tokens come when another
// call has just used up the server's room, which is the worst moment to send.
func (r *Standard) afterQueueing(backoff, queued time.Duration, attempt int, class Class) time.Duration {
	growth := max(r.ceiling(attempt, class)/max(r.ceiling(1, class), 1), 1)
	return max(backoff-queued, backoff/growth)
}

// sleep waits until the coming attempt is due.
func (c *Call) sleep() {
	if c.over {
		return
	}
	var wait time.Duration
	if delay := c.attempt.delay(); delay > 0 {
		wait = delay - time.Since(c.attempt.decidedAt)
	}
	if pause.For(c.ctx, wait) != nil {
		c.abandon(contextEnd(c.ctx))
	}
}
