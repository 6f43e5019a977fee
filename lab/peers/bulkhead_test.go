package peers

import (
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/bulkhead"

	"github.com/retryquota/retryquota/retry"
)

// The limit has room for every goroutine. failsafe-go's bulkhead stands alone, without a retry policy.
func BenchmarkMaxInFlight(b *testing.B) {
	const limit = 100
	measure(b, "ours", func(*testing.B) op {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxInFlight = limit })
		return func(int) bool { n, _ := retry.Do(ctx, r, succeed); return n == 1 }
	})
	measure(b, "failsafe-go", func(*testing.B) op {
		executor := failsafe.With(bulkhead.NewBuilder[int](limit).WithMaxWaitTime(time.Minute).Build())
		get := func() (int, error) { return succeed(ctx) }
		return func(int) bool { n, _ := executor.Get(get); return n == 1 }
	})
}
