package clients

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
)

func init() { logging.Disable() }

func redisClient(t *testing.T, s *testserver.Server) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: s.Addr, MaxRetries: -1, DialerRetries: 1})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestRedisAnswers(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t, "redis-server")
	ctx, client := t.Context(), redisClient(t, server)
	expectCode := func(code string, err error, class retry.Class) {
		t.Helper()
		if err == nil || !strings.HasPrefix(err.Error(), code) {
			t.Fatalf("got %v, want %s", err, code)
		}
		expect(t, code, err, class, 0)
	}
	set := func() error { return client.Set(ctx, "a", 1, 0).Err() }

	expectCode("redis: nil", client.Get(ctx, "a").Err(), retry.Fatal)
	expectCode("ERR unknown command", client.Do(ctx, "connection reset").Err(), retry.Fatal)
	expectCode("redis: transaction failed", client.Watch(ctx, func(tx *redis.Tx) error {
		check(t, set())
		_, err := tx.TxPipelined(ctx, func(p redis.Pipeliner) error { return p.Incr(ctx, "a").Err() })
		return err
	}, "a"), retry.Conflict)

	// A script echoes the answers that take long to bring about.
	for _, code := range []string{"TRYAGAIN", "BUSY", "ERR max number of clients"} {
		expectCode(code, client.Eval(ctx, "return redis.error_reply(ARGV[1])", nil, code+" reached").Err(), retry.Transient)
	}

	check(t, client.ConfigSet(ctx, "min-replicas-to-write", "1").Err())
	expectCode("NOREPLICAS", set(), retry.Transient)

	// Redis hangs up after UNBLOCKED, so that connection must not go back to client's pool.
	reader, blocked := redisClient(t, server), make(chan error)
	go func() {
		blocked <- reader.XRead(ctx, &redis.XReadArgs{Streams: []string{"s", "$"}, Block: time.Minute}).Err()
	}()
	testserver.Eventually(t, "a blocked client", func() bool { return strings.Contains(client.Info(ctx).Val(), "blocked_clients:1") })
	check(t, client.Do(ctx, "REPLICAOF", "127.0.0.1", testserver.FreePort(t)).Err())
	expectCode("UNBLOCKED", <-blocked, retry.Transient)
	expectCode("READONLY", set(), retry.Transient)
	expectCode("READONLY", client.Eval(ctx, "return redis.call('SET', 'a', 1)", nil).Err(), retry.Transient)
	_, err := client.TxPipelined(ctx, func(p redis.Pipeliner) error { return p.Incr(ctx, "a").Err() })
	expect(t, "a transaction on a replica", err, retry.Transient, 0)
	check(t, client.ConfigSet(ctx, "replica-serve-stale-data", "no").Err())
	expectCode("MASTERDOWN", client.Get(ctx, "a").Err(), retry.Transient)

	node := redisClient(t, testserver.Redis(t, "redis-server", "--cluster-enabled", "yes", "--cluster-port", testserver.FreePort(t)))
	expectCode("CLUSTERDOWN", node.Get(ctx, "a").Err(), retry.Transient)
}

func TestRedisPoolTimeout(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t, "redis-server")
	client := redis.NewClient(&redis.Options{Addr: server.Addr, MaxRetries: -1, PoolSize: 1, PoolTimeout: time.Millisecond})
	defer client.Close()
	only := client.Conn()
	check(t, only.Ping(t.Context()).Err())

	var errs []error
	check(t, retry.Run(t.Context(), retry.NewStandard(fast), func(ctx context.Context) error {
		if len(errs) == 1 {
			check(t, only.Close())
		}
		errs = append(errs, client.Incr(ctx, "n").Err())
		return errs[len(errs)-1]
	}))
	if !errors.Is(errs[0], redis.ErrPoolTimeout) {
		t.Errorf("the first attempt returned %v", errs[0])
	}
	expect(t, "a full pool", errs[0], retry.Transient, 0)
	if n := client.Get(t.Context(), "n").Val(); n != "1" {
		t.Errorf("incremented %s times", n)
	}
}

// 200 calls a second meet a restart, after which Redis loads its data for about 1 s.
func TestRedisRestart(t *testing.T) {
	s := testserver.Redis(t, "redis-server", "--key-load-delay", "1000", "--loading-process-events-interval-bytes", "1024", "--rdbcompression", "no")
	client := redisClient(t, s)
	for i := range 900 {
		check(t, client.Set(t.Context(), strconv.Itoa(i), strings.Repeat("x", 1024), 0).Err())
	}
	check(t, client.Save(t.Context()).Err())

	var calls, lost, loading atomic.Int64
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxHold = 20 * time.Second }) // for a busy machine
	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		for tick := time.Tick(5 * time.Millisecond); ctx.Err() == nil; <-tick {
			wg.Go(func() {
				calls.Add(1)
				if retry.Run(t.Context(), r, func(ctx context.Context) error {
					err := client.Get(ctx, "0").Err()
					if redis.IsLoadingError(err) {
						loading.Add(1)
					}
					return err
				}) != nil {
					lost.Add(1)
				}
			})
		}
	})
	testserver.Eventually(t, "some calls", func() bool { return calls.Load() > 40 })
	s.Kill()
	s.Start()
	testserver.Eventually(t, "Redis to load", func() bool { return client.Get(ctx, "0").Err() == nil })
	stop()
	wg.Wait()
	t.Logf("lost %d of %d calls, with %d answers of LOADING", lost.Load(), calls.Load(), loading.Load())
	if loading.Load() < 20 || lost.Load()*20 > loading.Load() {
		t.Error("too many were lost")
	}
}
