package redisstore_test

import (
	"bufio"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

// wantExact calls for some keys at once, so that they share round trips. The store must
// allow want of each key's calls.
func wantExact(t *testing.T, l *window.Limiter, keys, calls int, want int64) {
	t.Helper()
	var wg sync.WaitGroup
	for i := range keys {
		wg.Go(func() {
			if allowed, degraded := storecheck.Flood(t, l, strconv.Itoa(i), 1, calls); allowed != want || degraded != 0 {
				t.Errorf("key %d: %d were allowed and %d degraded, want %d and 0", i, allowed, degraded, want)
			}
		})
	}
	wg.Wait()
}

func TestClusterMovesASlot(t *testing.T) {
	t.Parallel()
	ctx, addrs := t.Context(), addrsOf(cluster(t))
	client := closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs}))
	store, key := redisstore.New(client), windowkey.Of(window.Request{Key: "0", Per: time.Hour})
	l, log := storecheck.Limiter(t, store, 10, storecheck.Patient)
	wantExact(t, l, 20, 2, 2)

	from, err := client.MasterForKey(ctx, key)
	check(t, err)
	to := connect(t, addrs[0])
	if from.Options().Addr == addrs[0] {
		to = connect(t, addrs[1])
	}
	host, port, _ := net.SplitHostPort(to.Options().Addr)
	slot, fromID, toID := from.ClusterKeySlot(ctx, key).Val(), from.ClusterMyID(ctx).Val(), to.ClusterMyID(ctx).Val()
	check(t, to.Do(ctx, "CLUSTER", "SETSLOT", slot, "IMPORTING", fromID).Err())
	check(t, from.Do(ctx, "CLUSTER", "SETSLOT", slot, "MIGRATING", toID).Err())
	wantExact(t, l, 20, 2, 2)

	check(t, from.Migrate(ctx, host, port, key, 0, time.Minute).Err())
	check(t, to.ScriptFlush(ctx).Err())
	wantExact(t, l, 20, 2, 2)
	wantExact(t, l, 1, 1, 1) // a lone call is redirected by other code than a pipeline

	check(t, to.Do(ctx, "CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	check(t, from.Do(ctx, "CLUSTER", "SETSLOT", slot, "NODE", toID).Err())
	wantExact(t, l, 20, 2, 2)
	wantExact(t, l, 1, 5, 1)
	log.Want(t, 0, 0)
}

// Left to itself, go-redis would look for the new primary after a minute.
func TestClusterFailoverIsFound(t *testing.T) {
	t.Parallel()
	servers := cluster(t)
	client := closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrsOf(servers), DialerRetries: 1}))
	l, _ := storecheck.Limiter(t, redisstore.New(client), 10)
	storecheck.AwaitRecovery(t, l)
	failOver(t, client, servers, windowkey.Of(window.Request{Key: "probe", Per: time.Hour}), (*testserver.Server).Kill)
	storecheck.AwaitRecovery(t, l)
}

// A call to a primary that hangs is given up before go-redis would resend it.
func TestQuotaFindsAClusterFailover(t *testing.T) {
	t.Parallel()
	ctx, servers := t.Context(), cluster(t)
	client := closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrsOf(servers), ReadTimeout: 1500 * time.Millisecond}))
	q, _ := newQuota(t, client, "my orders", still)
	flushed := func() bool { return q.AddTokens(1) == nil && q.Flush(ctx) == nil }
	testserver.Eventually(t, "a flush", flushed)
	failOver(t, client, servers, storedKey, (*testserver.Server).Pause)
	testserver.Eventually(t, "a flush to the new primary", flushed)
}

// failOver has the server of key fail, and gives its slot to another.
func failOver(t *testing.T, client *redis.ClusterClient, servers []*testserver.Server, key string, fail func(*testserver.Server)) {
	ctx := t.Context()
	primary, err := client.MasterForKey(ctx, key)
	check(t, err)
	i, slot := slices.Index(addrsOf(servers), primary.Options().Addr), primary.ClusterKeySlot(ctx, key).Val()
	heirID := connect(t, servers[(i+1)%3].Addr).ClusterMyID(ctx).Val()
	fail(servers[i])
	for _, survivor := range []*testserver.Server{servers[(i+1)%3], servers[(i+2)%3]} {
		check(t, connect(t, survivor.Addr).Do(ctx, "CLUSTER", "SETSLOT", slot, "NODE", heirID).Err())
	}
}

// A client for one server, whose server is a cluster.
func TestClusterBehindOneAddress(t *testing.T) {
	t.Parallel()
	client := connect(t, testserver.Redis(t, "redis-server", "--cluster-enabled", "yes", "--cluster-port", testserver.FreePort(t)).Addr)
	check(t, client.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
	awaitCluster(t, client)
	l, _ := storecheck.Limiter(t, redisstore.New(client), 5, storecheck.Patient)
	wantExact(t, l, 20, 8, 5)
}

func TestProxyThatShardsByFirstKey(t *testing.T) {
	t.Parallel()
	var shards []*redis.Client
	for range 3 {
		shards = append(shards, connect(t, testserver.Redis(t, "redis-server").Addr))
	}
	addr := shardingProxy(t, shards)
	for _, want := range []int64{4, 1, 0, 0} { // in four processes
		l, _ := storecheck.Limiter(t, redisstore.New(connect(t, addr)), 5, storecheck.Patient)
		wantExact(t, l, 30, 4, want)
	}
	for i, shard := range shards {
		if shard.DBSize(t.Context()).Val() == 0 {
			t.Errorf("shard %d has no keys", i)
		}
	}
}

// shardingProxy starts a proxy that sends each script to the shard of its first key, and
// refuses other commands.
func shardingProxy(t *testing.T, shards []*redis.Client) (addr string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	serve := func(conn net.Conn) {
		defer conn.Close()
		for commands := bufio.NewReader(conn); ; {
			args, err := readCommand(commands)
			if err != nil {
				return
			}
			if !strings.HasPrefix(args[0].(string), "eval") {
				fmt.Fprint(conn, "-ERR unknown command\r\n")
				continue
			}
			shard := shards[crc32.ChecksumIEEE([]byte(args[3].(string)))%uint32(len(shards))]
			if reply, err := shard.Do(t.Context(), args...).Text(); err != nil {
				fmt.Fprintf(conn, "-%v\r\n", err)
			} else {
				fmt.Fprintf(conn, "$%d\r\n%s\r\n", len(reply), reply)
			}
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return listener.Addr().String()
}

func readCommand(r *bufio.Reader) (args []any, err error) {
	var count, length int
	if _, err := fmt.Fscanf(r, "*%d\n", &count); err != nil {
		return nil, err
	}
	for range count {
		if _, err := fmt.Fscanf(r, "$%d\n", &length); err != nil {
			return nil, err
		}
		arg := make([]byte, length+len("\r\n"))
		if _, err := io.ReadFull(r, arg); err != nil {
			return nil, err
		}
		args = append(args, string(arg[:length]))
	}
	return args, nil
}

func TestRingHoldsOnlyTheCounts(t *testing.T) {
	t.Parallel()
	addrs := map[string]string{"a": testserver.Redis(t, "redis-server").Addr, "b": testserver.Redis(t, "redis-server").Addr}
	for range 20 {
		l, _ := storecheck.Limiter(t, redisstore.New(closing(t, redis.NewRing(&redis.RingOptions{Addrs: addrs}))), 20, storecheck.Patient)
		wantExact(t, l, 1000, 1, 1)
	}
	var keys int64
	for _, addr := range addrs {
		keys += connect(t, addr).DBSize(t.Context()).Val()
	}
	if keys != 1000 {
		t.Errorf("1,000 windows take %d keys", keys)
	}
}
