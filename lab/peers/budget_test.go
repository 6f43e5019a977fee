package peers

import (
	"testing"

	juju "github.com/juju/ratelimit"
	"golang.org/x/time/rate"

	"github.com/retryquota/retryquota/budget"
)

func BenchmarkBudget(b *testing.B) {
	const capacity, perSecond = 1 << 30, 1e8 // every call is allowed
	measure(b, "ours", func(*testing.B) op {
		limiter := must(budget.New(func(o *budget.Options) { o.Capacity, o.PerSecond = capacity, perSecond }))
		return func(int) bool { return limiter.TryConsume(1) == nil }
	})
	measure(b, "x-time-rate", func(*testing.B) op {
		limiter := rate.NewLimiter(perSecond, capacity)
		return func(int) bool { return limiter.Allow() }
	})
	measure(b, "juju", func(*testing.B) op {
		limiter := juju.NewBucketWithRate(perSecond, capacity)
		return func(int) bool { return limiter.TakeAvailable(1) == 1 }
	})
}
