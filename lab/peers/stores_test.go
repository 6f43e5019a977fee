package peers

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/stores/redisstore"
)

// BenchmarkScale has no peer. It fails if a queue of calls makes a store look down.
func BenchmarkScale(b *testing.B) {
	client := redis.NewClient(&redis.Options{Addr: testserver.Redis(b, "redis-server").Addr})
	defer client.Close()
	memcached := memcache.New(testserver.Memcached(b).Addr)
	memcached.MaxIdleConns = 20
	defer memcached.Close()
	var log strings.Builder
	quota := redisstore.NewQuota(client, "key", func(o *redisstore.QuotaOptions) {
		o.Tokens, o.Logger = 1<<30, slog.New(slog.NewTextHandler(&log, nil))
	})
	defer func() {
		if err := quota.Close(); err != nil || log.Len() > 0 {
			b.Error(err, &log)
		}
	}()

	// Depositors never block, so thousands of them starve the flush until it times out.
	starved := redisstore.NewQuota(client, "deposits", func(o *redisstore.QuotaOptions) { o.Logger = slog.New(slog.DiscardHandler) })
	defer starved.Close()

	keys := keyring(100_000)
	for _, work := range []struct {
		name string
		do   op
	}{
		{"quota-deposit", func(int) bool { return starved.AddTokens(1) == nil }},
		{"quota-retry", func(int) bool { release, err := quota.GetToken(ctx, 14); return err == nil && release() == nil }},
		{"redis-window", oursWindow(redisstore.New(client), keys)},
		{"memcached-window", oursWindow(memcachestore.New(memcached), keys)},
	} {
		for _, goroutines := range []int{1, 8, 1000, 10_000} {
			b.Run(fmt.Sprintf("%s/goroutines=%d", work.name, goroutines), func(b *testing.B) { run(b, goroutines, repeat(work.do)) })
		}
	}
}
