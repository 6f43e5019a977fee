package redisstore_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

func TestStore(t *testing.T) {
	t.Parallel()
	everyServer(t, func(t *testing.T, client redis.UniversalClient) {
		store := redisstore.New(client)
		storetest.Run(t, store)
		wantEveryKeyToExpire(t, client)

		// With the script gone, in a pipeline and alone.
		l, log := storecheck.Limiter(t, store, 3, storecheck.Patient)
		for round := range 5 {
			check(t, client.ScriptFlush(t.Context()).Err())
			var wg sync.WaitGroup
			for i := range 40 {
				wg.Go(func() {
					if d, err := l.Allow(t.Context(), strconv.Itoa(i), 1); err != nil || d.Allowed != (round < 3) {
						t.Errorf("round %d: %+v, %v", round, d, err)
					}
				})
			}
			wg.Wait()
		}
		log.Want(t, 0, 0)
	})
}

// The script and window.Counts must agree to the last token, since one stores what the
// other reports. Only miniredis has a clock that can be set.
func TestScriptAgreesWithCounts(t *testing.T) {
	t.Parallel()
	server := miniredis.RunT(t)
	store := redisstore.New(connect(t, server.Addr()))
	for seed := range uint64(24) {
		rng := rand.New(rand.NewPCG(seed, 0))
		req := window.Request{
			Key: fmt.Sprint(seed), Weighted: seed%2 == 0,
			Limit: []uint{3, 1000, min(math.MaxUint, 1<<53-1)}[seed%3],
			Per:   []time.Duration{time.Millisecond, time.Minute, 24 * time.Hour, 3650 * 24 * time.Hour}[seed/6],
		}
		var counts window.Counts
		now := time.Unix(1_800_000_000, 0)
		for range 60 {
			step := time.Duration((rng.Float64() - 0.2) * float64(req.Per) / float64(1+rng.IntN(8)))
			now = now.Add(step.Truncate(time.Microsecond))
			server.SetTime(now)
			req.Cost = 1 + rng.UintN(req.Limit/uint(1+rng.IntN(3)))

			before, _ := counts.MarshalText()
			want := counts.Take(req, now)
			if !want.Allowed { // nothing is stored
				check(t, counts.UnmarshalText(before))
			}
			got, err := store.Take(t.Context(), req)
			check(t, err)
			wantText, _ := counts.MarshalText()
			if gotText, _ := server.Get(windowkey.Of(req)); got != want || gotText != string(wantText) {
				t.Fatalf("%+v: got %+v and %q, want %+v and %q", req, got, gotText, want, wantText)
			}
		}
	}
}

// Where Lua's own product would round up to the next whole number.
func TestScriptWeighsExactly(t *testing.T) {
	server := miniredis.RunT(t)
	store := redisstore.New(connect(t, server.Addr()))
	const limit = 2_000_000_001
	req := window.Request{Limit: limit, Cost: limit, Per: 2000 * time.Second, Weighted: true}
	start := time.Unix(1_800_000_000, 0)
	server.SetTime(start)
	_, err := store.Take(t.Context(), req)
	check(t, err)

	server.SetTime(start.Add(req.Per + time.Microsecond)) // the weighed count is 2e9 - 1/2e9
	req.Cost = 2
	for _, want := range []bool{true, false} {
		if d, err := store.Take(t.Context(), req); err != nil || d.Allowed != want {
			t.Errorf("got %+v, %v, want Allowed %v", d, err, want)
		}
	}
}

func TestLargestLimit(t *testing.T) {
	l, _ := storecheck.Limiter(t, redisstore.New(connect(t, anyServer(t))), math.MaxUint, storecheck.Patient)
	if allowed, _ := storecheck.Flood(t, l, "key", 1, 3); allowed != 3 {
		t.Errorf("%d allowed", allowed)
	}
	if err := l.Wait(t.Context(), "key", math.MaxUint); math.MaxUint > 1<<53 && !errors.Is(err, budget.ErrTooCostly) {
		t.Errorf("a cost that Lua cannot count: %v", err)
	}
}

func TestEightProcessesWithClocksApart(t *testing.T) {
	if addr := storecheck.ChildAddr(); addr != "" {
		synctest.Test(t, func(t *testing.T) { // a clock of this process's own
			time.Sleep(time.Duration(os.Getpid()%64) * time.Hour)
			storecheck.BeOneOfEight(t, redisstore.New(connect(t, addr)))
		})
		return
	}
	storecheck.EightProcesses(t, anyServer(t))
}

func TestRoundTrips(t *testing.T) {
	proxy := testserver.NewProxy(t, testserver.Redis(t, "redis-server").Addr)
	l, _ := storecheck.Limiter(t, redisstore.New(connect(t, proxy.Addr)), 50, storecheck.Patient)
	storecheck.Flood(t, l, "warm", 1, 1)

	proxy.Replies.Store(0)
	storecheck.Flood(t, l, "alone", 1, 100)
	if proxy.Replies.Load() != 100 {
		t.Errorf("100 calls in a row took %d round trips", proxy.Replies.Load())
	}
	proxy.Replies.Store(0)
	if allowed, _ := storecheck.Flood(t, l, "together", 64, 50); proxy.Replies.Load() > 1600 || allowed != 50 {
		t.Errorf("3,200 concurrent calls took %d round trips, and %d were allowed", proxy.Replies.Load(), allowed)
	}
}

func TestWindowOutages(t *testing.T) {
	t.Parallel()
	storecheck.WindowOutages(t, func(t *testing.T) (*testserver.Server, window.Store) {
		server := testserver.Redis(t, "redis-server")
		return server, redisstore.New(connect(t, server.Addr))
	})
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	primary := testserver.Redis(t, "redis-server", "--repl-diskless-sync-delay", "0")
	replica := connect(t, testserver.Redis(t, "redis-server", "--replicaof", strings.Replace(primary.Addr, ":", " ", 1)).Addr)
	l, _ := storecheck.Limiter(t, redisstore.New(connect(t, primary.Addr)), 5, storecheck.Patient)
	storecheck.Flood(t, l, "key", 1, 3)
	testserver.Eventually(t, "the counts to replicate", func() bool {
		return strings.HasSuffix(replica.Get(t.Context(), windowkey.Of(window.Request{Key: "key", Per: time.Hour})).Val(), " 3 0")
	})

	client, replicated := sentinel(t, primary), replica.Subscribe(t.Context(), "after")
	defer func() { _ = replicated.Close() }()
	l, _ = storecheck.Limiter(t, redisstore.New(client), 5)
	storecheck.AwaitRecovery(t, l)
	testserver.Eventually(t, "the sentinel to find the replica", func() bool {
		return replica.PubSubNumSub(t.Context(), "__sentinel__:hello").Val()["__sentinel__:hello"] > 0
	})
	flood := useUp(t, 54, func() redis.UniversalClient { return client })
	check(t, connect(t, primary.Addr).Publish(t.Context(), "after", "the counts").Err())
	_, err := replicated.ReceiveMessage(t.Context())
	check(t, err)

	primary.Kill()
	flood()
	storecheck.AwaitRecovery(t, l)
	if allowed, degraded := flood(); allowed != 50 || degraded == 0 {
		t.Errorf("through the failover, %d were allowed and %d degraded, at a limit of 50", allowed, degraded)
	}
	if allowed, degraded := storecheck.Flood(t, l, "key", 1, 5); allowed != 2 || degraded != 0 {
		t.Errorf("after the failover, %d were allowed and %d degraded", allowed, degraded)
	}
}

func TestForeignDataIsLeftAlone(t *testing.T) {
	client := connect(t, anyServer(t))
	for _, command := range [][]any{{"SET", "precious"}, {"SET", ""}, {"SET", "12"}, {"RPUSH", "precious"}} {
		check(t, client.Del(t.Context(), storecheck.TakenKey, windowkey.Of(window.Request{Key: "free", Per: time.Hour})).Err())
		check(t, client.Do(t.Context(), command[0], storecheck.TakenKey, command[1]).Err())
		storecheck.ForeignKey(t, redisstore.New(client), storecheck.TakenKey)
		value := client.Get(t.Context(), storecheck.TakenKey).Val() + client.LIndex(t.Context(), storecheck.TakenKey, 0).Val()
		if value != command[1] || client.TTL(t.Context(), storecheck.TakenKey).Val() != -1 {
			t.Errorf("%v became %q, or was made to expire", command, value)
		}
	}
}

// This is all that a window writes. Earlier releases must be able to read it.
func TestWindowWritesFormat1(t *testing.T) {
	server := miniredis.RunT(t)
	l, _ := storecheck.Limiter(t, redisstore.New(connect(t, server.Addr())), 10, storecheck.Patient)
	for i, calls := range []int{4, 0, 3} {
		server.SetTime(time.Unix(int64(1_800_000_000+180*i), 0))
		storecheck.Flood(t, l, "taken", 1, calls)
	}
	if value, _ := server.Get(storecheck.TakenKey); value != "rqw1 10000002 3 4 0 4" || len(server.Keys()) != 1 {
		t.Errorf("the server has %s", server.Dump())
	}
}

func TestWindowFormat1(t *testing.T) {
	client := connect(t, anyServer(t))
	storecheck.OpensFormat1(t, redisstore.New(client), func(key, value string) {
		check(t, client.Set(t.Context(), key, value, time.Hour).Err())
	})
}

// These are the rules in docs/fleet.md.
const rules, clusterRules = "~retryquota:1:* +eval +evalsha +get +set +time", " +cluster|slots +command"

// setUser gives the user "app" the password "SECRET", and the rules but for one command.
func setUser(t *testing.T, addr, rules, missing string) {
	command := []any{"ACL", "SETUSER", "app", "reset", "on", ">SECRET"}
	for rule := range strings.FieldsSeq(rules) {
		if rule != "+"+missing {
			command = append(command, rule)
		}
	}
	check(t, connect(t, addr).Do(t.Context(), command...).Err())
}

func TestClusterACL(t *testing.T) {
	t.Parallel()
	addrs := addrsOf(cluster(t))
	for _, addr := range addrs {
		setUser(t, addr, rules+clusterRules, "")
	}
	client := closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs, Username: "app", Password: "SECRET"}))
	l, windowLog := storecheck.Limiter(t, redisstore.New(client), 5, storecheck.Patient)
	storecheck.Flood(t, l, "key", 4, 4)
	q, quotaLog := newQuota(t, client, "key", patient)
	take(t, q, 1)
	windowLog.Want(t, 0, 0)
	quotaLog.Want(t, 0, 0)
}

func TestACL(t *testing.T) {
	for _, program := range []string{"redis-server", "valkey-server"} {
		addr := testserver.Redis(t, program).Addr
		for _, missing := range []string{"", "get", "set", "time", "evalsha"} {
			setUser(t, addr, rules, missing)
			client := closing(t, redis.NewClient(&redis.Options{Addr: addr, Username: "app", Password: "SECRET"}))
			l, windowLog := storecheck.Limiter(t, redisstore.New(client), 5, storecheck.Patient)
			storecheck.Flood(t, l, missing, 1, 1)
			q, quotaLog := newQuota(t, client, missing, patient)
			take(t, q, 1)
			for _, log := range []string{windowLog.String(), quotaLog.String()} {
				named := regexp.MustCompile(`(?i)(permission|can't run).*\b` + missing + `\b`).MatchString(log)
				switch {
				case strings.Contains(log, "SECRET"):
					t.Errorf("%s without %q logs the password: %s", program, missing, log)
				case missing == "" && log != "":
					t.Errorf("%s with every permission: %s", program, log)
				case missing != "" && !named:
					t.Errorf("%s without %q does not name it: %s", program, missing, log)
				}
			}
		}
	}
}

func TestNilClient(t *testing.T) {
	for _, client := range []redis.UniversalClient{nil, (*redis.Client)(nil), (*redis.ClusterClient)(nil)} {
		storecheck.RejectsNilClient(t, func() { redisstore.New(client) })
		storecheck.RejectsNilClient(t, func() { redisstore.NewQuota(client, "key") })
	}
}
