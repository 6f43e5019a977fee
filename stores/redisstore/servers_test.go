package redisstore_test

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
)

func TestMain(m *testing.M) {
	logging.Disable() // go-redis reports each failed dial
	storecheck.Main(m)
}

// connect returns a client on default options, which ignore deadlines and resend commands.
func connect(t *testing.T, addr string) *redis.Client {
	return closing(t, redis.NewClient(&redis.Options{Addr: addr}))
}

func closing[C redis.UniversalClient](t *testing.T, client C) C {
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// anyServer is a real Redis, or miniredis where there is none.
func anyServer(t *testing.T) string {
	if testserver.Installed("redis-server") {
		return testserver.Redis(t, "redis-server").Addr
	}
	return miniredis.RunT(t).Addr()
}

// everyServer runs test against each kind of server that is installed.
func everyServer(t *testing.T, test func(*testing.T, redis.UniversalClient)) {
	storecheck.Together(t, map[string]func(*testing.T){
		"miniredis": func(t *testing.T) { test(t, connect(t, miniredis.RunT(t).Addr())) },
		"redis":     func(t *testing.T) { test(t, connect(t, testserver.Redis(t, "redis-server").Addr)) },
		"valkey":    func(t *testing.T) { test(t, connect(t, testserver.Redis(t, "valkey-server").Addr)) },
		"sentinel":  func(t *testing.T) { test(t, sentinel(t, testserver.Redis(t, "redis-server"))) },
		"cluster": func(t *testing.T) {
			test(t, closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrsOf(cluster(t))})))
		},
	})
}

func addrsOf(servers []*testserver.Server) (addrs []string) {
	for _, server := range servers {
		addrs = append(addrs, server.Addr)
	}
	return addrs
}

// through returns a dialer that reaches each server through its proxy.
func through(link storecheck.Link) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, link.Proxies[addr].Addr)
	}
}

// cluster starts three primaries.
func cluster(t *testing.T) []*testserver.Server {
	const size, slots = 3, 16384
	var (
		servers []*testserver.Server
		nodes   []*redis.Client
	)
	for i := range size {
		bus := testserver.FreePort(t)
		server := testserver.Redis(t, "redis-server", "--cluster-enabled", "yes", "--cluster-port", bus)
		servers, nodes = append(servers, server), append(nodes, connect(t, server.Addr))
		host, port, _ := net.SplitHostPort(server.Addr)
		check(t, nodes[i].ClusterAddSlotsRange(t.Context(), i*slots/size, (i+1)*slots/size-1).Err())
		check(t, nodes[0].Do(t.Context(), "CLUSTER", "MEET", host, port, bus).Err())
	}
	for _, node := range nodes {
		awaitCluster(t, node)
	}
	return servers
}

func awaitCluster(t *testing.T, node *redis.Client) {
	testserver.Eventually(t, "the cluster to form", func() bool {
		return strings.Contains(node.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
	})
}

func sentinel(t *testing.T, primary *testserver.Server) *redis.Client {
	config := fmt.Sprintf("sentinel monitor main %s 1\nsentinel down-after-milliseconds main 500\n", strings.Replace(primary.Addr, ":", " ", 1))
	addr := testserver.Sentinel(t, "redis-server", config).Addr
	return closing(t, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{addr}}))
}

// wantEveryKeyToExpire also checks that there are keys, and that all are in our name space.
func wantEveryKeyToExpire(t *testing.T, client redis.UniversalClient) {
	checkNode := func(ctx context.Context, node *redis.Client) error {
		for _, key := range node.Keys(ctx, "*").Val() {
			if node.PTTL(ctx, key).Val() == -1 || !strings.HasPrefix(key, "retryquota:1:") {
				t.Errorf("the key %.80q never expires, or is not ours", key)
			}
		}
		return nil
	}
	if c, ok := client.(*redis.ClusterClient); ok {
		check(t, c.ForEachMaster(t.Context(), checkNode))
	} else {
		check(t, checkNode(t.Context(), client.(*redis.Client)))
	}
	if client.DBSize(t.Context()).Val() == 0 {
		t.Error("there are no keys")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
