package retry

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/pace"
	"github.com/retryquota/retryquota/ratelimit"
)

// A RateLimiter is a retry quota, such as those of package ratelimit. If it also
// has a method Remaining() uint, each [Event] reports the balance.
type RateLimiter interface {
	// GetToken takes cost tokens, and returns a func that gives them back.
	// Any error refuses the retry. A quota that waits for tokens should call
	// [ratelimit.MayQueue] first.
	GetToken(ctx context.Context, cost uint) (release func() error, err error)

	// AddTokens deposits tokens. Its error, like that of a release, is ignored:
	// the call has its result by then.
	AddTokens(uint) error
}

// StandardOptions configures a [Standard]. Negative durations count as zero.
type StandardOptions struct {
	// Name is the dependency, for errors, logs and metrics.
	Name string

	// MaxAttempts counts the first attempt too. The default is 3, and 0 or less
	// means the default.
	MaxAttempts int

	// The backoff before retry n is uniform in [0, min(base × 2^(n-1), MaxBackoff)).
	// The base is ThrottleBaseDelay after a [Throttle], and BaseDelay otherwise.
	// The defaults are 50 ms, 1 s and 20 s. The range shrinks to fit a deadline
	// that is near.
	BaseDelay, ThrottleBaseDelay, MaxBackoff time.Duration

	// MaxHint is the longest server hint that is waited out (see [After]). A
	// longer one stops the call. The default is 1 min.
	MaxHint time.Duration

	// MaxHold is the longest that one call waits, in all, for a dependency that
	// other calls have found to be down. Retries are then held back until they can
	// work, which rides out a restart. The default is 2 s, and 0 turns holding off.
	// Each hold lasts at most MaxBackoff. Under the AWS SDK it needs [Standard.Attach].
	MaxHold time.Duration

	// Adaptive finds the rate that the dependency accepts, and paces all attempts to it
	// from the first [Throttle] until throttles stop. Calls wait in order of arrival, with
	// retries first, and one that would miss its deadline fails at once. A throttle backs
	// off from BaseDelay, and costs no tokens and no attempt until its call has been
	// throttled for MaxHint. Under the AWS SDK that needs [Standard.Attach]; without it,
	// calls are only paced. The wait for a turn counts towards a call's deadline.
	Adaptive bool

	// Backoff, if set, replaces the formula above. Hints still apply.
	Backoff BackoffDelayer

	// RateLimiter is the quota. The default, also for nil, is a new
	// [ratelimit.Elastic].
	RateLimiter RateLimiter

	// A retry costs RetryCost after a [Transient] error, and ThrottlingRetryCost after a [Throttle].
	// A first attempt that succeeds deposits NoRetryIncrement. The defaults are the AWS SDK's: 14, 5
	// and 1.
	RetryCost, ThrottlingRetryCost, NoRetryIncrement uint

	// Classify sorts the errors that [Mark] and [After] have not. The default,
	// also for nil, is [Classify].
	Classify func(error) Class

	// AttemptTimeout, unless 0, limits each attempt. An attempt that times out is [Transient]. Under
	// [Do] the op's context ends when the op returns, so read streams inside the op. Under the AWS
	// SDK it needs [Standard.Attach].
	AttemptTimeout time.Duration

	// Observe, if set, is told of each decision, on the calling goroutine.
	// See [LogObserver] and [MeterObserver].
	Observe func(context.Context, Event)
}

const defaultMaxAttempts = 3

// A Standard is the retry policy for one dependency, with the quota that all calls
// to it share. It is safe for concurrent use. Make one with [NewStandard].
//
// Apart from Begin, With, Attach and AttemptTimeout, its methods are there to make
// it an aws.RetryerV2.
type Standard struct {
	opts StandardOptions
	*dependency

	// plain says that a first attempt needs neither a timeout nor an event.
	plain bool

	// releaseAttempt is the method settleUnpacedAttempt, kept so that the AWS SDK can be
	// handed it for each attempt without an allocation.
	releaseAttempt func(error) error
}

// A dependency is what a retryer shares with those that [Standard.With] makes from it.
type dependency struct {
	gate  gate
	pacer pace.Pacer // hears of throttles only under Adaptive

	// These two serve the AWS SDK's loop; see sdk.go.
	refunded  atomic.Int64
	sdkDelays sync.Map
}

// NewStandard returns a retryer. The options start at their defaults.
func NewStandard(optFns ...func(*StandardOptions)) *Standard {
	r := &Standard{dependency: new(dependency), opts: StandardOptions{
		MaxAttempts:         defaultMaxAttempts,
		BaseDelay:           50 * time.Millisecond,
		ThrottleBaseDelay:   time.Second,
		MaxBackoff:          20 * time.Second,
		MaxHint:             time.Minute,
		MaxHold:             2 * time.Second,
		RateLimiter:         ratelimit.NewElastic(),
		RetryCost:           14,
		ThrottlingRetryCost: 5,
		NoRetryIncrement:    1,
		Classify:            Classify,
	}}
	r.configure(optFns)
	if r.opts.RateLimiter == nil {
		r.opts.RateLimiter = ratelimit.NewElastic()
	}
	return r
}

// With returns a retryer with other options, which start at r's. It shares r's quota
// and what r knows of the dependency, so changes to RateLimiter and Adaptive are ignored.
// It is cheap enough to make for one call, and works under r's [Standard.Attach].
func (r *Standard) With(optFns ...func(*StandardOptions)) *Standard {
	derived := &Standard{dependency: r.dependency, opts: r.opts}
	derived.configure(optFns)
	derived.opts.RateLimiter, derived.opts.Adaptive = r.opts.RateLimiter, r.opts.Adaptive
	return derived
}

// configure applies optFns to r's options, and corrects values that are out of range.
func (r *Standard) configure(optFns []func(*StandardOptions)) {
	o := &r.opts
	for _, fn := range optFns {
		fn(o)
	}
	if o.MaxAttempts <= 0 {
		o.MaxAttempts = defaultMaxAttempts
	}
	if o.Classify == nil {
		o.Classify = Classify
	}
	for _, d := range []*time.Duration{&o.BaseDelay, &o.ThrottleBaseDelay, &o.MaxBackoff, &o.MaxHint, &o.MaxHold, &o.AttemptTimeout} {
		*d = max(*d, 0)
	}
	r.plain = o.AttemptTimeout == 0 && o.Observe == nil
	r.releaseAttempt = r.settleUnpacedAttempt
}

// MaxAttempts returns the option of that name.
func (r *Standard) MaxAttempts() int { return r.opts.MaxAttempts }

// AttemptTimeout returns the option of that name.
func (r *Standard) AttemptTimeout() time.Duration { return r.opts.AttemptTimeout }
