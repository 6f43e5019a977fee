package storm

import (
	"context"
	"math"
	"sync"
	"time"

	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go/middleware"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/retrypolicy"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A Contender is a way of limiting retries.
type Contender struct {
	Name string
	new  func(Scenario, backoff) retryFunc
}

// A retryFunc makes one call.
type retryFunc func(ctx context.Context, attempt func() error) error

// Contenders returns them all, with retryquota last.
func Contenders() []Contender {
	return []Contender{NoQuota(), AWS(), {"failsafe-go", newFailsafe}, {"gRPC (model)", newGRPC}, {"Finagle (model)", newFinagle}, Ours()}
}

// NoQuota retries every failure.
func NoQuota() Contender {
	return Contender{"No quota", func(s Scenario, b backoff) retryFunc { return newDo(s, b, ratelimit.None) }}
}

// Ours is retry.Do with an Elastic.
func Ours() Contender {
	return Contender{"retryquota", func(s Scenario, b backoff) retryFunc {
		return newDo(s, b, ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Tokens, o.Window, o.MaxWait = s.Tokens, s.Window, s.MaxWait }))
	}}
}

// AWS is the SDK's standard retryer, in the SDK's own retry loop.
func AWS() Contender {
	return Contender{"AWS SDK", func(s Scenario, b backoff) retryFunc {
		r := awsretry.NewStandard(func(o *awsretry.StandardOptions) { o.MaxAttempts, o.Backoff = s.Attempts, b })
		loop := awsretry.NewAttemptMiddleware(r, func(request any) any { return request })
		return func(ctx context.Context, attempt func() error) error {
			_, _, err := loop.HandleFinalize(ctx, middleware.FinalizeInput{}, middleware.FinalizeHandlerFunc(
				func(context.Context, middleware.FinalizeInput) (middleware.FinalizeOutput, middleware.Metadata, error) {
					return middleware.FinalizeOutput{}, middleware.Metadata{}, attempt()
				}))
			return err
		}
	}}
}

// backoff is the default of both the SDK and retryquota, but seeded. Every contender uses
// it, so that only their quotas differ and a run can be repeated.
type backoff struct{ dice *dice }

func (b backoff) BackoffDelay(attempt int, err error) (time.Duration, error) {
	base := 50 * time.Millisecond
	if retry.Classify(err) == retry.Throttle {
		base = time.Second
	}
	return time.Duration(b.dice.roll() * min(math.Ldexp(float64(base), attempt-1), float64(20*time.Second))), nil
}

func newDo(s Scenario, b backoff, quota retry.RateLimiter) retryFunc {
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts, o.Backoff, o.RateLimiter = s.Attempts, b, quota })
	return func(ctx context.Context, attempt func() error) error {
		_, err := retry.Do(ctx, r, func(context.Context) (struct{}, error) { return struct{}{}, attempt() })
		return err
	}
}

func newFailsafe(s Scenario, b backoff) retryFunc {
	executor := failsafe.With(retrypolicy.NewBuilder[any]().WithMaxAttempts(s.Attempts).WithBudget(budget.New()).
		WithDelayFunc(func(e failsafe.ExecutionAttempt[any]) time.Duration {
			delay, _ := b.BackoffDelay(e.Attempts(), e.LastError())
			return delay
		}).Build())
	return func(_ context.Context, attempt func() error) error { return executor.Run(attempt) }
}

// modelled is a retry loop around a rule, which hears of each attempt and says whether it
// allows a retry. It is asked under a lock.
func modelled(s Scenario, b backoff, rule func(attempt int, err error) bool) retryFunc {
	var mu sync.Mutex
	return func(_ context.Context, attempt func() error) error {
		for n := 1; ; n++ {
			err := attempt()
			mu.Lock()
			allowed := rule(n, err)
			mu.Unlock()
			if err == nil || n == s.Attempts || !allowed {
				return err
			}
			delay, _ := b.BackoffDelay(n, err)
			time.Sleep(delay)
		}
	}
}

// newGRPC models gRPC's retry throttling with 10 tokens and a ratio of 0.1: a failure
// costs one, a success earns the ratio, and retries need more than half.
func newGRPC(s Scenario, b backoff) retryFunc {
	tokens := 10.0
	return modelled(s, b, func(_ int, err error) bool {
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
func newFinagle(s Scenario, b backoff) retryFunc {
	var calls, retries []time.Time
	return modelled(s, b, func(attempt int, err error) bool {
		now := time.Now()
		if attempt == 1 {
			calls = append(calls, now)
		}
		for _, times := range []*[]time.Time{&calls, &retries} {
			for len(*times) > 0 && now.Sub((*times)[0]) > 10*time.Second {
				*times = (*times)[1:]
			}
		}
		if err == nil || attempt == s.Attempts || len(retries) >= len(calls)/5+100 {
			return false
		}
		retries = append(retries, now)
		return true
	})
}
