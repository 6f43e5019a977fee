package peers

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/go-chi/httprate"
	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

// Every call is allowed, so every call writes.
const limit, per = 1 << 30, time.Minute

func oursWindow(store window.Store, keys []string) op {
	limiter := must(window.New(store, limit, per))
	return func(i int) bool {
		d, _ := limiter.Allow(ctx, keys[i%len(keys)], 1)
		return d.Allowed && !d.Degraded
	}
}

// warm makes every key a known one, in another order than they are then used in.
func warm(keys []string, do op) op {
	for _, i := range rand.Perm(len(keys)) {
		do(i)
	}
	return do
}

func benchmarkMemory(b *testing.B, keys []string) {
	measure(b, "ours", func(*testing.B) op { return warm(keys, oursWindow(window.NewMemoryStore(), keys)) })
	// The counter only counts. A decision reads it, weighs, and adds, under a lock, as
	// httprate's middleware does; the middleware's headers are left out.
	measure(b, "httprate", func(*testing.B) op {
		var mu sync.Mutex
		counter := httprate.NewLocalLimitCounter(per)
		return warm(keys, func(i int) bool {
			key, now := keys[i%len(keys)], time.Now().UTC()
			start := now.Truncate(per)
			mu.Lock()
			defer mu.Unlock()
			current, previous, _ := counter.Get(key, start, start.Add(-per))
			count := float64(current) + float64(previous)*float64(per-now.Sub(start))/float64(per)
			return count < limit && counter.Increment(key, start) == nil
		})
	})
}

func BenchmarkMemoryOneKey(b *testing.B)   { benchmarkMemory(b, keyring(1)) }
func BenchmarkMemoryManyKeys(b *testing.B) { benchmarkMemory(b, keyring(100_000)) }

func BenchmarkMemoryMillionKeys(b *testing.B) { benchmarkMemory(b, keyring(1_000_000)) }

func benchmarkRedis(b *testing.B, keys []string) {
	client := redis.NewClient(&redis.Options{Addr: testserver.Redis(b, "redis-server").Addr, ContextTimeoutEnabled: true})
	defer client.Close()
	measure(b, "ours", func(*testing.B) op { return oursWindow(redisstore.New(client), keys) })
	measure(b, "redis_rate", func(*testing.B) op {
		limiter := redis_rate.NewLimiter(client)
		// A rate so high that a call's share of time rounds to nothing would skip the write.
		rule := redis_rate.Limit{Rate: 1000, Burst: limit, Period: per}
		return func(i int) bool {
			result, err := limiter.Allow(ctx, keys[i%len(keys)], rule)
			return err == nil && result.Allowed == 1
		}
	})
}

func BenchmarkRedisOneKey(b *testing.B)   { benchmarkRedis(b, keyring(1)) }
func BenchmarkRedisManyKeys(b *testing.B) { benchmarkRedis(b, keyring(10_000)) }

func benchmarkMemcached(b *testing.B, keys []string) {
	client := memcache.New(testserver.Memcached(b).Addr)
	client.MaxIdleConns = 64
	defer client.Close()
	measure(b, "ours", func(*testing.B) op { return oursWindow(memcachestore.New(client), keys) })
	measure(b, "get+incr", func(*testing.B) op {
		return func(i int) bool { return getAndIncrement(client, keys[i%len(keys)]) }
	})
}

func BenchmarkMemcachedOneKey(b *testing.B)   { benchmarkMemcached(b, keyring(1)) }
func BenchmarkMemcachedManyKeys(b *testing.B) { benchmarkMemcached(b, keyring(10_000)) }

// getAndIncrement is a model of the usual sliding window on Memcached, which
// mennanov/limiters also follows: read the previous window's counter and increment the
// current one, in a goroutine so that a context could end the wait. It counts refused
// calls too.
func getAndIncrement(client *memcache.Client, key string) bool {
	allowed := make(chan bool, 1)
	go func() {
		now := time.Now()
		start := now.Truncate(per)
		var previous int
		if item, err := client.Get(fmt.Sprint(key, ":", start.Add(-per).Unix())); err == nil {
			previous, _ = strconv.Atoi(string(item.Value))
		}
		name := fmt.Sprint(key, ":", start.Unix())
		current, err := client.Increment(name, 1)
		if errors.Is(err, memcache.ErrCacheMiss) {
			_ = client.Add(&memcache.Item{Key: name, Value: []byte("0")})
			current, err = client.Increment(name, 1)
		}
		allowed <- err == nil && float64(current)+float64(previous)*float64(per-now.Sub(start))/float64(per) <= limit
	}()
	return <-allowed
}
