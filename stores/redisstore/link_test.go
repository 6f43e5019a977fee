package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

const far = 50 * time.Millisecond

func TestOverLinks(t *testing.T) {
	t.Parallel()
	single := func(program string, honoursDeadlines bool) func(*testing.T) {
		return func(t *testing.T) {
			addr := testserver.Redis(t, program).Addr
			storecheck.OverLinks(t, func(t *testing.T, link storecheck.Link) window.Store {
				options := &redis.Options{Addr: link.Proxies[addr].Addr, ContextTimeoutEnabled: honoursDeadlines}
				return redisstore.New(closing(t, redis.NewClient(options)))
			}, addr)
		}
	}
	storecheck.Together(t, map[string]func(*testing.T){
		"redis":  single("redis-server", true),
		"valkey": single("valkey-server", false),
		"cluster": func(t *testing.T) {
			addrs := addrsOf(cluster(t))
			storecheck.OverLinks(t, func(t *testing.T, link storecheck.Link) window.Store {
				return redisstore.New(closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, Dialer: through(link)})))
			}, addrs...)
		},
	})
}

// useUp has four processes take turns at 50 an hour, for so many calls in all. It returns a
// func that floods from each, and returns how many have been allowed since the start.
func useUp(t *testing.T, calls int, client func() redis.UniversalClient) (flood func() (allowed, degraded int64)) {
	var (
		limiters        [4]*window.Limiter
		allowed, missed atomic.Int64
	)
	call := func(l *window.Limiter, n int) {
		a, d := storecheck.Flood(t, l, t.Name(), 1, n)
		allowed.Add(a)
		missed.Add(d)
	}
	for i := range limiters {
		limiters[i], _ = storecheck.Limiter(t, redisstore.New(client()), 50)
		storecheck.AwaitRecovery(t, limiters[i])
	}
	for i := range calls {
		call(limiters[i%4], 1)
	}
	return func() (int64, int64) {
		var wg sync.WaitGroup
		for _, l := range limiters {
			wg.Go(func() { call(l, 100) })
		}
		wg.Wait()
		return allowed.Load(), missed.Load()
	}
}

func TestPauseDoesNotLiftTheLimit(t *testing.T) {
	t.Parallel()
	subtests := map[string]func(*testing.T){}
	// After 50 calls, the processes were last told of room for 3, 2, 1 and 0.
	for calls, want := range map[int]int64{54: 50, 50: 56} {
		for _, program := range []string{"redis-server", "valkey-server"} {
			subtests[fmt.Sprint(program, calls)] = func(t *testing.T) {
				server := testserver.Redis(t, program)
				flood := useUp(t, calls, func() redis.UniversalClient { return connect(t, server.Addr) })
				server.Pause()
				storecheck.Promptly(t, func() {
					if allowed, degraded := flood(); allowed != want || degraded < 400 {
						t.Errorf("%d were allowed and %d degraded, want %d and 400", allowed, degraded, want)
					}
				})
			}
		}
	}
	storecheck.Together(t, subtests)
}

// Four greedy processes fill a key of 600 a minute, and go on through a pause. By the bound in
// docs/fleet.md, each adds what it was last told remains, and ten for each second since then.
func TestPauseStaysWithinTheStatedBound(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t, "redis-server")
	var limiters [4]*window.Limiter
	for i := range limiters {
		var err error
		limiters[i], err = window.New(redisstore.New(connect(t, server.Addr)), 600, time.Minute, func(o *window.Options) {
			o.StoreTimeout, o.Logger = time.Second, slog.New(slog.DiscardHandler)
		})
		check(t, err)
	}
	start, remaining := time.Now(), 0.0
	for _, l := range limiters {
		storecheck.Flood(t, l, "key", 1, 149)
	}
	for _, l := range limiters {
		d, err := l.Allow(t.Context(), "key", 1)
		check(t, err)
		remaining += float64(d.Remaining)
	}

	server.Pause()
	var (
		wg    sync.WaitGroup
		added atomic.Int64
	)
	for _, l := range limiters {
		wg.Go(func() {
			allowed, _ := storecheck.Flood(t, l, "key", 1, 600)
			added.Add(allowed)
		})
	}
	wg.Wait()
	bound := remaining + 4*10*time.Since(start).Seconds()
	t.Logf("%d were added, with a bound of %.0f", added.Load(), bound)
	if got := float64(added.Load()); got > bound || got <= remaining {
		t.Errorf("want more than the %.0f that remained, and no more than the bound", remaining)
	}
}

func TestLostReplyCountsOnceAndFallsBack(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, anyServer(t))
	l, _ := storecheck.Limiter(t, redisstore.New(connect(t, proxy.Addr)), 100, storecheck.Patient)
	storecheck.Flood(t, l, "key", 1, 1)
	proxy.CutReplies.Store(1)
	if allowed, degraded := storecheck.Flood(t, l, "key", 1, 110); allowed != 99 || degraded != 1 {
		t.Errorf("%d were allowed and %d degraded, want 99 and 1", allowed, degraded)
	}
}

func TestSilentConnectionIsLeftBehind(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, anyServer(t))
	l, _ := storecheck.Limiter(t, redisstore.New(connect(t, proxy.Addr)), 10)
	storecheck.AwaitRecovery(t, l)
	proxy.MuteReplies.Store(1)
	storecheck.Promptly(t, func() {
		if _, degraded := storecheck.Flood(t, l, "key", 1, 1); degraded != 1 {
			t.Error("a call without an answer was not degraded")
		}
		storecheck.AwaitRecovery(t, l)
	})
	if allowed, _ := storecheck.Flood(t, l, "key", 1, 10); allowed != 9 {
		t.Errorf("%d more were allowed after 1, at a limit of 10", allowed)
	}
}

// As after a failover to another region: connecting now takes longer than StoreTimeout.
func TestServerThatHasMovedAwayIsUsed(t *testing.T) {
	t.Parallel()
	addr := testserver.Redis(t, "redis-server").Addr
	near, distant := testserver.NewProxy(t, addr), testserver.NewSlowProxy(t, addr, 3*far)
	var proxy atomic.Pointer[testserver.Proxy]
	proxy.Store(near)
	dial := func(_ context.Context, network, _ string) (net.Conn, error) {
		return net.Dial(network, proxy.Load().Addr)
	}
	l, _ := storecheck.Limiter(t, redisstore.New(closing(t, redis.NewClient(&redis.Options{Addr: addr, Dialer: dial, ContextTimeoutEnabled: true}))), 10)
	storecheck.AwaitRecovery(t, l)
	storecheck.Flood(t, l, "key", 1, 10)

	proxy.Store(distant)
	near.CutReplies.Store(math.MaxInt64)
	storecheck.AwaitRecovery(t, l)
	if distant.Replies.Load() == 0 {
		t.Error("the old connection was used")
	}
}

func TestFailedShardLeavesTheOthersExact(t *testing.T) {
	t.Parallel()
	subtests := map[string]func(*testing.T){}
	for name, fail := range map[string]func(*testserver.Server){"Killed": (*testserver.Server).Kill, "Hung": (*testserver.Server).Pause} {
		subtests["Cluster/"+name] = func(t *testing.T) {
			servers := cluster(t)
			failOneShard(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrsOf(servers)}), servers[1], fail)
		}
		subtests["Ring/"+name] = func(t *testing.T) {
			a, b := testserver.Redis(t, "redis-server"), testserver.Redis(t, "redis-server")
			options := &redis.RingOptions{Addrs: map[string]string{"a": a.Addr, "b": b.Addr}, HeartbeatFrequency: time.Hour}
			failOneShard(t, redis.NewRing(options), b, fail)
		}
	}
	storecheck.Together(t, subtests)
}

func failOneShard(t *testing.T, client redis.UniversalClient, victim *testserver.Server, fail func(*testserver.Server)) {
	store := redisstore.New(closing(t, client))
	l, _ := storecheck.Limiter(t, store, 1, func(o *window.Options) { o.StoreTimeout = time.Second })
	const keys = 30
	for i := range keys {
		storecheck.Flood(t, l, strconv.Itoa(i), 1, 1)
	}
	fail(victim)
	var (
		wg   sync.WaitGroup
		lost atomic.Int64
	)
	for i := range keys {
		key, want := strconv.Itoa(i), [2]int64{}
		if store.Shard(window.Request{Key: key, Per: time.Hour}) == victim.Addr {
			want = [2]int64{0, 50}
			lost.Add(1)
		}
		wg.Go(func() {
			var got [2]int64
			for range 50 {
				allowed, degraded := storecheck.Flood(t, l, key, 1, 1)
				got = [2]int64{got[0] + allowed, got[1] + degraded}
				time.Sleep(20 * time.Millisecond)
			}
			if got != want {
				t.Errorf("key %s: %v were allowed and degraded, want %v", key, got, want)
			}
		})
	}
	wg.Wait()
	if lost.Load() == 0 || lost.Load() == keys {
		t.Errorf("%d of %d keys were on the shard", lost.Load(), keys)
	}
}

func TestWaitersAreServedTogether(t *testing.T) {
	t.Parallel()
	addr := anyServer(t)
	proxy := testserver.NewSlowProxy(t, addr, 5*time.Millisecond)
	q, _ := newQuota(t, connect(t, proxy.Addr), "key", still, patient, func(o *redisstore.QuotaOptions) { o.MaxWait = time.Minute })
	other, _ := newQuota(t, connect(t, addr), "key", still, patient)
	take(t, other, 500)
	var wg sync.WaitGroup
	for range 500 {
		wg.Go(func() {
			if _, err := q.GetToken(t.Context(), 14); err != nil {
				t.Error(err)
			}
		})
	}
	testserver.Eventually(t, "the waiters to poll", func() bool { return proxy.Replies.Load() > 8 })
	before := proxy.Replies.Load()
	check(t, other.AddTokens(100_000))
	check(t, other.Flush(t.Context()))
	wg.Wait()
	if trips := proxy.Replies.Load() - before; trips > 25 {
		t.Errorf("serving 500 waiters took %d round trips", trips)
	}
	wantBalance(t, connect(t, addr), "key", 100_000-500*14)
}

// Held retries release their tokens and pay again. Here they also queue, leave at any
// moment, and lose replies.
func TestPayingAgainAndAgainLosesNothing(t *testing.T) {
	t.Parallel()
	addr := anyServer(t)
	proxy := testserver.NewSlowProxy(t, addr, 5*time.Millisecond)
	q, log := newQuota(t, connect(t, proxy.Addr), "key", still, patient, func(o *redisstore.QuotaOptions) { o.MaxWait = 30 * time.Millisecond })
	take(t, q, 10)
	var (
		wg   sync.WaitGroup
		held atomic.Int64
	)
	for i := range 100 {
		wg.Go(func() {
			for round := range 30 {
				if i == 0 && round%10 == 5 {
					proxy.CutReplies.Store(1)
				}
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(1+(i+round)%40)*time.Millisecond)
				if release, err := q.GetToken(ctx, 14); err == nil {
					if n := held.Add(14); n > 490 {
						t.Errorf("%d tokens are held at once", n)
					}
					time.Sleep(time.Millisecond)
					held.Add(-14)
					_ = release()
				}
				cancel()
			}
		})
	}
	wg.Wait()
	check(t, q.Close())
	other, _ := newQuota(t, connect(t, addr), "key", still, patient)
	testserver.Eventually(t, "the balance to be whole", func() bool { return balance(t, other) == 490 })
	log.Want(t, 0, 0)
}

func TestCloseLosesNothing(t *testing.T) {
	t.Parallel()
	addr := anyServer(t)
	direct := connect(t, addr)
	q, _ := newQuota(t, connect(t, testserver.NewSlowProxy(t, addr, far).Addr), "key", still, patient)
	early, late := take(t, q, 100), take(t, q, 14)
	check(t, early())
	var wg sync.WaitGroup
	for range 2 {
		wg.Go(func() {
			if err := q.Close(); err != nil {
				t.Error(err)
			}
			wantBalance(t, direct, "key", 486)
		})
	}
	wg.Wait()
	check(t, late())
	wantBalance(t, direct, "key", 500)
}

func TestFlushDoesNotWaitForAServerThatIsDown(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t, "redis-server")
	client := connect(t, server.Addr)
	q, _ := newQuota(t, client, "key", still, func(o *redisstore.QuotaOptions) { o.StoreTimeout = time.Second })
	release := take(t, q, 100)
	server.Pause()
	if q.AddTokens(1) != nil || q.Flush(t.Context()) == nil {
		t.Fatal("Flush reached a server that is paused")
	}
	check(t, release())
	for range 15 { // invocations of a Lambda, during which a probe falls due
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		check(t, q.AddTokens(1))
		if err := q.Flush(ctx); err == nil || ctx.Err() != nil {
			t.Errorf("Flush succeeded, or waited: %v", err)
		}
		cancel()
		time.Sleep(100 * time.Millisecond)
	}
	server.Resume()
	testserver.Eventually(t, "Flush to succeed", func() bool { return q.Flush(t.Context()) == nil })
	wantBalance(t, client, "key", 516)
}

func TestPauseDoesNotRefillTheQuota(t *testing.T) {
	t.Parallel()
	subtests := map[string]func(*testing.T){}
	for reason, tt := range map[string]struct {
		others, own      uint // tokens that are taken before the pause
		othersBack, back bool // the others' come back before the pause, and our own during it
		want             uint
	}{
		"an empty fleet has nothing":     {others: 500, want: 0},
		"what the fleet had left":        {others: 400, own: 30, want: 70},
		"our own tokens come back":       {others: 400, own: 100, back: true, want: 100},
		"the fleet's recovery is copied": {others: 500, othersBack: true, want: 500},
	} {
		subtests[reason] = func(t *testing.T) {
			server := testserver.Redis(t, "redis-server")
			client := connect(t, server.Addr)
			other, _ := newQuota(t, client, "key", still, patient)
			q, _ := newQuota(t, client, "key", still, func(o *redisstore.QuotaOptions) { o.StoreTimeout = time.Second })
			othersRelease, release := take(t, other, tt.others), take(t, q, tt.own)
			balance(t, q)
			if tt.othersBack {
				check(t, errors.Join(othersRelease(), other.Flush(t.Context())))
				balance(t, q)
			}
			server.Pause()
			defer server.Resume()
			if tt.back {
				check(t, release())
			}
			if got := balance(t, q); got != tt.want {
				t.Errorf("the local quota has %d tokens, want %d", got, tt.want)
			}
		}
	}
	storecheck.Together(t, subtests)
}
