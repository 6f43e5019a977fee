package storm

import (
	"cmp"
	"context"
	"time"

	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/failsafe-go/failsafe-go/adaptivelimiter"

	"github.com/retryquota/retryquota/retry"
)

// AdaptiveContenders returns the contenders for [Limits] and [FalseLimits], with retryquota last.
func AdaptiveContenders() []Contender {
	return []Contender{AWSAdaptive(), Adaptive()}
}

// OverloadContenders returns the contenders for [Overloads] and [FalseOverloads], with Adaptive last.
func OverloadContenders() []Contender {
	return []Contender{AWS(), Ours(), FailsafeLimiter(), failsafeWaiting(), Adaptive()}
}

// FailsafeLimiter is failsafe-go's adaptive limiter with its defaults, inside its retry policy. A
// call that finds the limiter full fails at once.
func FailsafeLimiter() Contender {
	return Contender{"failsafe-go's limiter", func(s Scenario) retryFunc {
		return failsafeAround(s, adaptivelimiter.NewWithDefaults[any]())
	}}
}

// failsafeWaiting is [FailsafeLimiter], but a call waits for room: for half of its time, if it has a deadline.
func failsafeWaiting() Contender {
	return Contender{"the same, waiting", func(s Scenario) retryFunc {
		return failsafeAround(s, adaptivelimiter.NewBuilder[any]().WithMaxWaitTime(cmp.Or(s.Deadline/2, time.Hour)).Build())
	}}
}

// Adaptive is [Ours] with the option of that name.
func Adaptive() Contender {
	return oursWith("Adaptive", func(o *retry.StandardOptions) {
		o.Adaptive = true
		// The seeded backoff stands in for the default, which under Adaptive starts from BaseDelay.
		o.Backoff = backoff{o.BaseDelay, min(o.BaseDelay, o.ThrottleBaseDelay), o.MaxBackoff}
	})
}

// AWSAdaptive is the SDK's adaptive mode, in the SDK's own retry loop.
func AWSAdaptive() Contender {
	return Contender{"AWS adaptive mode", func(s Scenario) retryFunc {
		loop := s.timed(sdkLoop(awsretry.NewAdaptiveMode(func(o *awsretry.AdaptiveModeOptions) {
			o.StandardOptions = append(o.StandardOptions, s.configureSDK)
		})))
		return func(ctx context.Context, attempt func(context.Context) error) error {
			return loop(slowContext{ctx}, attempt)
		}
	}}
}

// A slowContext lets a little time pass whenever the SDK waits on it. The adaptive mode
// sleeps for what is missing of a token, and tries again. When that sleep rounds to zero,
// a real clock moves on anyway, but the fake one would stand still for ever.
type slowContext struct{ context.Context }

func (c slowContext) Done() <-chan struct{} {
	time.Sleep(20 * time.Microsecond)
	return c.Context.Done()
}
