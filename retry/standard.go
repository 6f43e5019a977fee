package retry

import (
	"context"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
)

// A RateLimiter is a retry quota, such as those of package ratelimit. If it also
// has a method Remaining() uint, each [Event] reports the balance.
type RateLimiter interface {
	// GetToken takes cost tokens, and returns a func that gives them back.
	// Any error refuses the retry.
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

	// The wait before retry n is uniform in [0, min(base × 2^(n-1), MaxBackoff)).
	// The base is ThrottleBaseDelay after a [Throttle], and BaseDelay otherwise.
	// The defaults are 50 ms, 1 s and 20 s. Time spent queueing for tokens counts
	// towards the wait, as far as that has grown since the first retry.
	BaseDelay, ThrottleBaseDelay, MaxBackoff time.Duration

	// MaxHint is the longest server hint that is waited out (see [After]). A
	// longer one stops the call. The default is 1 min.
	MaxHint time.Duration

	// Backoff, if set, replaces the formula above. Hints still apply.
	Backoff BackoffDelayer

	// RateLimiter is the quota. The default, also for nil, is a new
	// [ratelimit.Elastic].
	RateLimiter RateLimiter

	// A retry costs ThrottlingRetryCost after a [Throttle], and RetryCost
	// otherwise. A first attempt that succeeds deposits NoRetryIncrement.
	// The defaults are the AWS SDK's: 14, 5 and 1.
	RetryCost, ThrottlingRetryCost, NoRetryIncrement uint

	// Classify sorts the errors that [Mark] and [After] have not. The default,
	// also for nil, is [Classify].
	Classify func(error) Class

	// AttemptTimeout, unless 0, limits each attempt. One that it ends is
	// [Transient]. Under [Do] the op's context ends when the op returns, so read
	// streams inside the op. Under the AWS SDK it needs [Standard.Attach].
	AttemptTimeout time.Duration

	// Observe, if set, is told of each decision, on the calling goroutine.
	// See [LogObserver] and [MeterObserver].
	Observe func(context.Context, Event)
}

// A Standard is the retry policy for one dependency, with the quota that all calls
// to it share. It is safe for concurrent use. Make one with [NewStandard].
//
// Apart from Begin, Attach and AttemptTimeout, its methods are there to make it an
// aws.RetryerV2.
type Standard struct {
	opts StandardOptions
	// plain says that a first attempt needs neither a timeout nor an event.
	plain bool

	// These serve the AWS SDK's loop; see sdk.go.
	releaseAttempt func(error) error
	_              [64]byte // keeps writes of refunded off the cache lines of opts
	refunded       atomic.Int64
}

// NewStandard returns a retryer. The options start at their defaults.
func NewStandard(optFns ...func(*StandardOptions)) *Standard {
	const defaultAttempts = 3
	o := StandardOptions{
		MaxAttempts:         defaultAttempts,
		BaseDelay:           50 * time.Millisecond,
		ThrottleBaseDelay:   time.Second,
		MaxBackoff:          20 * time.Second,
		MaxHint:             time.Minute,
		RateLimiter:         ratelimit.NewElastic(),
		RetryCost:           14,
		ThrottlingRetryCost: 5,
		NoRetryIncrement:    1,
		Classify:            Classify,
	}
	for _, fn := range optFns {
		fn(&o)
	}
	if o.MaxAttempts <= 0 {
		o.MaxAttempts = defaultAttempts
	}
	if o.RateLimiter == nil {
		o.RateLimiter = ratelimit.NewElastic()
	}
	for _, d := range []*time.Duration{&o.BaseDelay, &o.ThrottleBaseDelay, &o.MaxBackoff, &o.MaxHint, &o.AttemptTimeout} {
		*d = max(*d, 0)
	}
	// The default is read off the same walk of the error that finds the marks.
	if reflect.ValueOf(o.Classify).Pointer() == reflect.ValueOf(Classify).Pointer() {
		o.Classify = nil
	}
	r := &Standard{opts: o, plain: o.AttemptTimeout == 0 && o.Observe == nil}
	r.releaseAttempt = r.settleAttempt
	return r
}

// MaxAttempts returns the option of that name.
func (r *Standard) MaxAttempts() int { return r.opts.MaxAttempts }

// AttemptTimeout returns the option of that name, for a loop that cannot use
// [Call.Context] because its results outlive the attempt.
func (r *Standard) AttemptTimeout() time.Duration { return r.opts.AttemptTimeout }

func (r *Standard) deposit() {
	_ = r.opts.RateLimiter.AddTokens(r.opts.NoRetryIncrement)
}
