package peers

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

var (
	escapedFunc func() int
	escapedTime time.Duration
)

// BenchmarkFloor times the parts that some rows cannot do without.
func BenchmarkFloor(b *testing.B) {
	b.Run("serial/closure", func(b *testing.B) {
		for i := range b.N {
			escapedFunc = func() int { return i + b.N }
		}
	})
	b.Run("serial/clock", func(b *testing.B) {
		start := time.Now()
		for range b.N {
			escapedTime = time.Since(start)
		}
	})
	// A Limiter calls this in a goroutine, so that it can stop waiting.
	client := redis.NewClient(&redis.Options{Addr: testserver.Redis(b, "redis-server").Addr})
	defer client.Close()
	b.Run("serial/redis-take", func(b *testing.B) {
		store := redisstore.New(client)
		for range b.N {
			must(store.Take(ctx, window.Request{Key: "key", Cost: 1, Limit: limit, Per: per}))
		}
	})
}
