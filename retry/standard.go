package retry

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/conns"
	"github.com/retryquota/retryquota/internal/hold"
	"github.com/retryquota/retryquota/internal/pace"
	"github.com/retryquota/retryquota/ratelimit"
)

// A Standard is the retry policy for one dependency, with the quota that all calls
// to it share. It is safe for concurrent use. Make one with [NewStandard], and pass it
// to [Do] or [Run].
//
// Its methods GetAttemptToken, GetInitialToken, GetRetryToken, IsErrorRetryable and RetryDelay
// are only there to make it an aws.RetryerV2.
type Standard struct {
	opts StandardOptions
	*dependency

	sdkRelease atomic.Pointer[func(error) error] // see GetInitialToken
}

// A dependency is what a retryer shares with those that [Standard.With] makes from it.
type dependency struct {
	gate    hold.Gate     // holds retries while the dependency is down
	pacer   pace.Pacer    // sets the rate; it hears of throttles only under Adaptive
	limiter *pace.Limiter // gives out the slots of MaxInFlight and Adaptive
	conns   conns.Tracker // retires connections that keep failing

	// These two serve the AWS SDK's loop; see settleAttempt and leaveDelay.
	refunded  atomic.Int64
	sdkDelays sync.Map
}

// NewStandard returns a retryer. The options start at their defaults.
func NewStandard(optFns ...func(*StandardOptions)) *Standard {
	r := &Standard{dependency: new(dependency), opts: defaultOptions()}
	r.opts.RateLimiter = ratelimit.NewElastic()
	r.opts.apply(optFns)
	r.limiter = pace.NewLimiter(r.opts.MaxInFlight, r.opts.Adaptive)
	if r.opts.RateLimiter == nil {
		r.opts.RateLimiter = ratelimit.NewElastic()
	}
	return r
}

// With returns a retryer with other options, which start at r's. It shares r's quota
// and what r knows of the dependency, so changes to RateLimiter, Adaptive and MaxInFlight are
// ignored. It is cheap enough to make for one call, and works under r's [Standard.Attach].
func (r *Standard) With(optFns ...func(*StandardOptions)) *Standard {
	derived := &Standard{dependency: r.dependency, opts: r.opts}
	derived.opts.apply(optFns)
	derived.opts.RateLimiter, derived.opts.Adaptive, derived.opts.MaxInFlight = r.opts.RateLimiter, r.opts.Adaptive, r.opts.MaxInFlight
	return derived
}

// MaxAttempts returns the option of that name.
func (r *Standard) MaxAttempts() int { return r.opts.MaxAttempts }

// AttemptTimeout returns the option of that name.
func (r *Standard) AttemptTimeout() time.Duration { return r.opts.AttemptTimeout }

// balance returns what the quota holds, if the quota tells.
func (r *Standard) balance() (tokens uint, ok bool) {
	if quota, ok := r.opts.RateLimiter.(interface{ Remaining() uint }); ok {
		return quota.Remaining(), true
	}
	return 0, false
}

// observe adds to e what r knows, and reports it.
func (r *Standard) observe(ctx context.Context, e Event) {
	if r.opts.Observe == nil {
		return
	}
	e.Name, e.Rate, e.HasRate = r.opts.Name, r.pacer.Rate(), r.opts.Adaptive
	e.Limit, _ = r.limiter.Status()
	e.Balance, e.HasBalance = r.balance()
	r.opts.Observe(ctx, e)
}

func (r *Standard) observeRetirement(ctx context.Context) {
	r.observe(ctx, Event{Outcome: Retired, Unsent: true})
}
