package redisstore_test

import (
	"context"
	"errors"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

// The tests in this file have real servers and a fake clock; see storecheck.FakeLink.

type dialer = func(ctx context.Context, network, addr string) (net.Conn, error)

// fakeClient returns a client for one server, or for a cluster if there are more. Its pool is
// never exhausted, since go-redis would then use timers that the whole process shares.
func fakeClient(t *testing.T, dial dialer, addrs ...string) redis.UniversalClient {
	return closing(t, redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs, Dialer: dial, PoolSize: 1000}))
}

func connectFake(addrs ...string) storecheck.ConnectFake {
	return func(t *testing.T, link *storecheck.FakeLink) window.Store {
		return redisstore.New(fakeClient(t, link.Dial, addrs...))
	}
}

// onRedisAndValkey runs test for each of the two programs.
func onRedisAndValkey(t *testing.T, test func(t *testing.T, program string)) {
	for _, program := range []string{"redis-server", "valkey-server"} {
		t.Run(program, func(t *testing.T) { test(t, program) })
	}
}

func TestHealthyIsNeverDegraded(t *testing.T) {
	t.Parallel()
	onRedisAndValkey(t, func(t *testing.T, program string) {
		storecheck.HealthyIsNeverDegraded(t, connectFake(testserver.Redis(t, program).Addr))
	})
	storecheck.HealthyIsNeverDegraded(t, connectFake(addrsOf(cluster(t))...))
}

func TestOutageRefusesNobodyUnderTheLimit(t *testing.T) {
	t.Parallel()
	storecheck.OutageRefusesNobodyUnderTheLimit(t, connectFake(testserver.Redis(t, "redis-server").Addr))
}

func TestShortOutageLosesNoJob(t *testing.T) {
	t.Parallel()
	storecheck.ShortOutageLosesNoJob(t, connectFake(testserver.Redis(t, "redis-server").Addr))
}

// A failover is how a primary goes, as the connections to it see that.
type failover struct {
	name   string
	happen func(t *testing.T, old *redis.Client, link *storecheck.FakeLink)
}

var failovers = []failover{
	{"demoted", func(t *testing.T, old *redis.Client, _ *storecheck.FakeLink) {
		check(t, old.Do(t.Context(), "REPLICAOF", "127.0.0.1", testserver.FreePort(t)).Err())
	}},
	{"reset", func(_ *testing.T, _ *redis.Client, link *storecheck.FakeLink) { link.Reset() }},
	{"silent", func(_ *testing.T, _ *redis.Client, link *storecheck.FakeLink) { link.Silence() }},
}

// inFailovers runs test for each failover. The client reaches the primary by a name, which
// failOver points at another server while 15 connections and 10 for pipelines are idle.
func inFailovers(t *testing.T, test func(t *testing.T, client redis.UniversalClient, failOver func()) time.Duration) {
	onRedisAndValkey(t, func(t *testing.T, program string) {
		for _, f := range failovers {
			old, heir := testserver.Redis(t, program), testserver.Redis(t, program)
			storecheck.InFakeTime(t, func(t *testing.T) {
				link := &storecheck.FakeLink{RoundTrip: 2 * time.Millisecond}
				var primary atomic.Pointer[testserver.Server]
				primary.Store(old)
				client := fakeClient(t, func(ctx context.Context, network, _ string) (net.Conn, error) {
					return link.Dial(ctx, network, primary.Load().Addr)
				}, old.Addr)

				took := test(t, client, func() {
					fillPools(t, client)
					primary.Store(heir)
					f.happen(t, connect(t, old.Addr), link)
				})
				t.Logf("%s: %v", f.name, took)
				if took == 0 || took > 1500*time.Millisecond {
					t.Errorf("%s: it fell back for %v, want up to 1.5s", f.name, took)
				}
			})
		}
	})
}

func fillPools(t *testing.T, client redis.UniversalClient) {
	var wg sync.WaitGroup
	for range 15 {
		wg.Go(func() { client.Ping(t.Context()) })
	}
	for range 10 {
		wg.Go(func() {
			pipe := client.Pipeline()
			pipe.Ping(t.Context())
			_, _ = pipe.Exec(t.Context())
		})
	}
	wg.Wait()
	if stats := client.PoolStats(); stats.IdleConns != 15 || stats.PipelineStats.IdleConns != 10 {
		t.Fatalf("%d connections are idle, and %d for pipelines", stats.IdleConns, stats.PipelineStats.IdleConns)
	}
}

func TestWindowLeavesTheOldPrimarysConnections(t *testing.T) {
	t.Parallel()
	inFailovers(t, func(t *testing.T, client redis.UniversalClient, failOver func()) time.Duration {
		l, _ := storecheck.Limiter(t, redisstore.New(client), 10_000)
		storecheck.Flood(t, l, "key", 1, 2)
		failOver()
		return storecheck.DegradedFor(t, l)
	})
}

func TestQuotaLeavesTheOldPrimarysConnections(t *testing.T) {
	t.Parallel()
	inFailovers(t, func(t *testing.T, client redis.UniversalClient, failOver func()) time.Duration {
		q, _ := newQuota(t, client, "key", still)
		take(t, q, 1)
		take(t, q, 1)
		failOver()
		start := time.Now()
		testserver.Eventually(t, "a flush", func() bool { return q.AddTokens(1) == nil && q.Flush(t.Context()) == nil })
		return time.Since(start)
	})
}

// Twice the keys that one batch at a time could carry, each with a deadline of four round trips.
// The test runs alone, since its thousands of goroutines would starve those that wait in real time.
func TestWorkDoesNotPileUp(t *testing.T) {
	const (
		calls     = 10_000
		roundTrip = 50 * time.Millisecond
		length    = 20 * roundTrip
	)
	addr := testserver.Redis(t, "redis-server").Addr
	storecheck.InFakeTime(t, func(t *testing.T) {
		l, _ := storecheck.Limiter(t, connectFake(addr)(t, &storecheck.FakeLink{RoundTrip: roundTrip}), 1)
		storecheck.Flood(t, l, "connect", 1, 1)
		var (
			wg      sync.WaitGroup
			allowed atomic.Int64
		)
		for i := range calls {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), 4*roundTrip)
				defer cancel()
				if d, _ := l.Allow(ctx, strconv.Itoa(i), 1); d.Allowed && !d.Degraded {
					allowed.Add(1)
				}
			})
			time.Sleep(length / calls)
		}
		wg.Wait()
		// A batch that has to connect is too slow for its callers. One batch at a time could not allow half.
		t.Logf("%d of 10,000 were allowed", allowed.Load())
		if allowed.Load() < calls*70/100 {
			t.Error("too few were allowed")
		}
	})
}

func TestNewProcessFarFromAnEmptyQuota(t *testing.T) {
	t.Parallel()
	for _, addrs := range [][]string{{testserver.Redis(t, "redis-server").Addr}, addrsOf(cluster(t))} {
		storecheck.InFakeTime(t, func(t *testing.T) {
			near, distant := fakeClient(t, new(storecheck.FakeLink).Dial, addrs...), &storecheck.FakeLink{RoundTrip: far}
			other, _ := newQuota(t, near, "key", still)
			take(t, other, 500)
			check(t, near.ScriptFlush(t.Context()).Err())

			q, _ := newQuota(t, fakeClient(t, distant.Dial, addrs...), "key", still)
			check(t, q.Flush(t.Context())) // of nothing, which must not pass for a quick round trip
			if _, err := q.GetToken(t.Context(), 14); err == nil {
				t.Errorf("on %d servers, a retry was granted", len(addrs))
			}
			// A process that has nothing but a success to report connects in Close.
			q, _ = newQuota(t, fakeClient(t, distant.Dial, addrs...), "key", still)
			check(t, errors.Join(q.AddTokens(3), q.Close()))
			wantBalance(t, near, "key", 3)
		})
	}
}

// A round trip that a freeze interrupts would time out, and pass for an outage.
func TestFlushLeavesNothingUnderWay(t *testing.T) {
	t.Parallel()
	addr := testserver.Redis(t, "redis-server").Addr
	storecheck.InFakeTime(t, func(t *testing.T) {
		client := fakeClient(t, (&storecheck.FakeLink{RoundTrip: far}).Dial, addr)
		q, _ := newQuota(t, client, "key", still, func(o *redisstore.QuotaOptions) { o.FlushInterval = far / 2 })
		check(t, errors.Join(q.AddTokens(1), q.Flush(t.Context()))) // the background flush falls due meanwhile
		synctest.Wait()
		if pool := client.PoolStats(); pool.IdleConns != pool.TotalConns {
			t.Errorf("after Flush, only %d of %d connections are idle", pool.IdleConns, pool.TotalConns)
		}
	})
}

func TestOldDepositsAreNotSentAfterAnOutage(t *testing.T) {
	t.Parallel()
	addr := testserver.Redis(t, "redis-server").Addr
	storecheck.InFakeTime(t, func(t *testing.T) {
		link := new(storecheck.FakeLink)
		client := fakeClient(t, link.Dial, addr)
		q, _ := newQuota(t, client, "key", still, func(o *redisstore.QuotaOptions) { o.Window = time.Second })
		take(t, q, 100)
		link.Down.Store(true)
		if q.AddTokens(1) != nil || q.Flush(t.Context()) == nil {
			t.Fatal("Flush reached a server that is down")
		}
		check(t, q.AddTokens(50))
		time.Sleep(10 * time.Second) // for probes to fail
		link.Down.Store(false)
		time.Sleep(10 * time.Second)
		check(t, q.Close())
		wantBalance(t, client, "key", 401)
	})
}
