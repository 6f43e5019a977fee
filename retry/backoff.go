package retry

import (
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/saturate"
)

// A BackoffDelayer chooses the wait before a retry. It is the AWS SDK's interface
// of the same name.
type BackoffDelayer interface {
	// BackoffDelay returns the wait after the given attempt, counted from 1,
	// failed with err. An error stops the call with [AttemptsSpent], except under
	// the AWS SDK without [Standard.Attach], where the usual wait applies.
	BackoffDelay(attempt int, err error) (time.Duration, error)
}

// delay returns the wait after the given attempt. It is usable even with an error.
func (r *Standard) delay(attempt int, f failure) (d time.Duration, err error) {
	if r.opts.Backoff != nil {
		d, err = r.opts.Backoff.BackoffDelay(attempt, f.err)
	}
	if r.opts.Backoff == nil || err != nil {
		d = pause.Jitter(r.ceiling(attempt, f.class))
	}
	// Callers that were all given one hint must not all come back at once.
	hint := min(f.hint, r.opts.MaxHint)
	return max(d, saturate.AddDuration(hint, pause.Jitter(hint/5))), err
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

// afterQueueing returns what is left of delay for a retry that has queued for its tokens.
// That time counts, or long backoffs would sit on the few tokens that the whole queue
// needs. A first retry's worth always remains: tokens come when another call has just
// used up the server's room, which is the worst moment to send.
func (r *Standard) afterQueueing(delay, queued time.Duration, attempt int, class Class) time.Duration {
	growth := max(r.ceiling(attempt, class)/max(r.ceiling(1, class), 1), 1)
	return max(delay-queued.Truncate(time.Millisecond), delay/growth)
}
