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
		base := r.opts.BaseDelay
		if f.class == Throttle {
			base = r.opts.ThrottleBaseDelay
		}
		d = pause.Jitter(doubled(base, max(attempt, 1)-1, r.opts.MaxBackoff))
	}
	// Callers that were all given one hint must not all come back at once.
	hint := min(f.hint, r.opts.MaxHint)
	return max(d, saturate.AddDuration(hint, pause.Jitter(hint/5))), err
}

// doubled returns min(base × 2^n, limit).
func doubled(base time.Duration, n int, limit time.Duration) time.Duration {
	if base > limit>>n {
		return limit
	}
	return base << n
}
