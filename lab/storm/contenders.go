package storm

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go/middleware"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/retrypolicy"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A Contender is a way of limiting retries.
type Contender struct {
	Name string
	new  func(Scenario) retryFunc
}

// A retryFunc makes one call.
type retryFunc func(ctx context.Context, attempt func(context.Context) error) error

// Contenders returns retryquota, last, and its peers.
func Contenders() []Contender {
	return []Contender{NoQuota(), AWS(), {"failsafe-go", newFailsafe}, {"gRPC (model)", newGRPC}, {"Finagle (model)", newFinagle}, Ours()}
}

// Ours is retry.Do with an Elastic.
func Ours() Contender { return oursWith("retryquota", func(*retry.StandardOptions) {}) }

// NoHolding is [Ours] with a MaxHold of 0.
func NoHolding() Contender {
	return oursWith("MaxHold 0", func(o *retry.StandardOptions) { o.MaxHold = 0 })
}

// NoQuota retries every failure after its backoff.
func NoQuota() Contender {
	return oursWith("No quota", func(o *retry.StandardOptions) { o.RateLimiter, o.MaxHold = ratelimit.None, 0 })
}

// oursWith is retry.Do with the scenario's options, and then change.
func oursWith(name string, change func(*retry.StandardOptions)) Contender {
	return Contender{name, func(s Scenario) retryFunc {
		r := retry.NewStandard(s.configure, change)
		return func(ctx context.Context, attempt func(context.Context) error) error {
			_, err := retry.Do(ctx, r, func(ctx context.Context) (struct{}, error) { return struct{}{}, attempt(ctx) })
			return err
		}
	}}
}

// configure changes retryquota's default options to the scenario's.
func (s Scenario) configure(o *retry.StandardOptions) {
	o.MaxAttempts, o.RateLimiter = s.Attempts, ratelimit.NewElastic(s.Quota...)
	for _, change := range s.Retry {
		change(o)
	}
	if o.Backoff == nil {
		o.Backoff = backoff{o.BaseDelay, o.ThrottleBaseDelay, o.MaxBackoff}
	}
}

// options returns the options that retryquota has in s.
func (s Scenario) options() (o retry.StandardOptions) {
	retry.NewStandard(s.configure, func(configured *retry.StandardOptions) { o = *configured })
	return o
}

// backoff is the default of both the SDK and retryquota, but seeded. Every contender uses
// it, so that only their quotas differ and a run can be repeated.
type backoff struct{ base, throttleBase, most time.Duration }

func (b backoff) BackoffDelay(attempt int, err error) (time.Duration, error) {
	f, ok := errors.AsType[*failure](err)
	if !ok {
		return 0, errors.New("storm: a backoff after an error that no attempt returned")
	}
	base := b.base
	if errors.Is(err, ErrThrottled) {
		base = b.throttleBase
	}
	ceiling := min(math.Ldexp(float64(base), attempt-1), float64(b.most))
	return time.Duration(f.jitter.draw(attempt) * ceiling), nil
}

// AWS is the SDK's standard retryer, in the SDK's own retry loop.
func AWS() Contender {
	return Contender{"AWS SDK", func(s Scenario) retryFunc { return s.timed(sdkLoop(awsretry.NewStandard(s.configureSDK))) }}
}

// timed gives a peer's attempts the scenario's AttemptTimeout.
func (s Scenario) timed(loop retryFunc) retryFunc {
	timeout := s.options().AttemptTimeout
	if timeout == 0 {
		return loop
	}
	return func(ctx context.Context, attempt func(context.Context) error) error {
		return loop(ctx, func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			return attempt(ctx)
		})
	}
}

func (s Scenario) configureSDK(o *awsretry.StandardOptions) {
	ours := s.options()
	o.MaxAttempts, o.Backoff = ours.MaxAttempts, ours.Backoff
}

func sdkLoop(r aws.Retryer) retryFunc {
	loop := awsretry.NewAttemptMiddleware(r, func(request any) any { return request })
	return func(ctx context.Context, attempt func(context.Context) error) error {
		_, _, err := loop.HandleFinalize(ctx, middleware.FinalizeInput{}, middleware.FinalizeHandlerFunc(
			func(ctx context.Context, _ middleware.FinalizeInput) (middleware.FinalizeOutput, middleware.Metadata, error) {
				return middleware.FinalizeOutput{}, middleware.Metadata{}, attempt(ctx)
			}))
		return err
	}
}

func newFailsafe(s Scenario) retryFunc { return failsafeAround(s) }

// failsafeAround is failsafe-go's retry policy with its default budget, around the inner policies.
func failsafeAround(s Scenario, inner ...failsafe.Policy[any]) retryFunc {
	o := s.options()
	retries := retrypolicy.NewBuilder[any]().WithMaxAttempts(o.MaxAttempts).WithBudget(budget.New()).
		AbortOnErrors(adaptivelimiter.ErrExceeded).
		WithDelayFunc(func(e failsafe.ExecutionAttempt[any]) time.Duration {
			delay, _ := o.Backoff.BackoffDelay(e.Attempts(), e.LastError())
			return delay
		}).Build()
	executor := failsafe.With(append([]failsafe.Policy[any]{retries}, inner...)...)
	return s.timed(func(ctx context.Context, attempt func(context.Context) error) error {
		return executor.WithContext(ctx).Run(func() error { return attempt(ctx) })
	})
}

// modelled is a retry loop around a rule, which hears of each attempt and says whether it
// allows a retry. It is asked under a lock.
func modelled(s Scenario, rule func(attempt int, err error) bool) retryFunc {
	var mu sync.Mutex
	o := s.options()
	return s.timed(func(ctx context.Context, attempt func(context.Context) error) error {
		for n := 1; ; n++ {
			err := attempt(ctx)
			mu.Lock()
			allowed := rule(n, err)
			mu.Unlock()
			if err == nil || n == o.MaxAttempts || !allowed {
				return err
			}
			delay, _ := o.Backoff.BackoffDelay(n, err)
			if err := sleep(ctx, delay); err != nil {
				return err
			}
		}
	})
}

// newGRPC models gRPC's retry throttling with 10 tokens and a ratio of 0.1: a failure
// costs one, a success earns the ratio, and retries need more than half.
func newGRPC(s Scenario) retryFunc {
	tokens := 10.0
	return modelled(s, func(_ int, err error) bool {
		if err == nil {
			tokens = min(tokens+0.1, 10)
		} else {
			tokens = max(tokens-1, 0)
		}
		return tokens > 5
	})
}

// newFinagle models Finagle's default budget: over the last 10 s, retries may be 20% of
// the calls plus 10 a second.
func newFinagle(s Scenario) retryFunc {
	var calls, retries []time.Time
	maxAttempts := s.options().MaxAttempts
	return modelled(s, func(attempt int, err error) bool {
		now := time.Now()
		if attempt == 1 {
			calls = append(calls, now)
		}
		for _, times := range []*[]time.Time{&calls, &retries} {
			for len(*times) > 0 && now.Sub((*times)[0]) > 10*time.Second {
				*times = (*times)[1:]
			}
		}
		if err == nil || attempt == maxAttempts || len(retries) >= len(calls)/5+100 {
			return false
		}
		retries = append(retries, now)
		return true
	})
}
