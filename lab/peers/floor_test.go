package peers

import (
	"regexp"
	"strconv"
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

	client := redis.NewClient(&redis.Options{Addr: testserver.Redis(b, "redis-server").Addr, ContextTimeoutEnabled: true})
	defer client.Close()
	store, quota := redisstore.New(client), redisstore.NewQuota(client, "key")
	defer quota.Close()
	take := func() { must(store.Take(ctx, window.Request{Key: "key", Cost: 1, Limit: limit, Per: per})) }
	// These report the server's own time in the script.
	for name, call := range map[string]func(){"window": take, "quota": func() { _, _ = quota.GetToken(ctx, 1) }} {
		b.Run("serial/redis-script-"+name, func(b *testing.B) {
			call() // loads the script
			must(client.ConfigResetStat(ctx).Result())
			for range b.N {
				call()
			}
			stat := regexp.MustCompile(`cmdstat_evalsha:.*usec_per_call=([0-9.]+)`).FindStringSubmatch(client.Info(ctx, "commandstats").Val())
			b.ReportMetric(1000*must(strconv.ParseFloat(stat[1], 64)), "ns/op")
		})
	}
}
