package memcachestore_test

import (
	"bufio"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

// connect returns a client that would wait far longer than a limiter does.
func connect(t *testing.T, addrs ...string) *memcache.Client {
	client := memcache.New(addrs...)
	client.Timeout, client.MaxIdleConns = 5*time.Second, 32
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestStore(t *testing.T) {
	storetest.Run(t, memcachestore.New(connect(t, testserver.Memcached(t).Addr, testserver.Memcached(t).Addr)))
}

func TestEightProcesses(t *testing.T) {
	if addr := storecheck.ChildAddr(); addr != "" {
		storecheck.BeOneOfEight(t, memcachestore.New(connect(t, addr)))
		return
	}
	storecheck.EightProcesses(t, testserver.Memcached(t).Addr)
}

func TestOutages(t *testing.T) {
	storecheck.WindowOutages(t, func(t *testing.T) (*testserver.Server, window.Store) {
		server := testserver.Memcached(t)
		return server, memcachestore.New(connect(t, server.Addr))
	})
}

func TestRestartBetweenCallsIsNoFailure(t *testing.T) {
	server := testserver.Memcached(t)
	l, log := storecheck.Limiter(t, memcachestore.New(connect(t, server.Addr)), 5, storecheck.Patient)
	for range 2 {
		if allowed, _ := storecheck.Flood(t, l, "key", 4, 4); allowed != 5 {
			t.Errorf("%d allowed", allowed)
		}
		server.Kill()
		server.Start()
	}
	log.Want(t, 0, 0)
}

func TestServerWithoutCompareAndSwapIsNamed(t *testing.T) {
	l, log := storecheck.Limiter(t, memcachestore.New(connect(t, testserver.Memcached(t, "-C").Addr)), 5, storecheck.Patient)
	if _, degraded := storecheck.Flood(t, l, "key", 1, 2); degraded != 1 || !strings.Contains(log.String(), "-C") {
		t.Errorf("%d calls were degraded, with the log %s", degraded, log)
	}
}

func TestDeadServerSparesTheKeysOfAnother(t *testing.T) {
	var servers memcache.ServerList
	live, dead := testserver.Memcached(t), testserver.Memcached(t)
	if err := servers.SetServers(live.Addr, dead.Addr); err != nil {
		t.Fatal(err)
	}
	dead.Kill()
	store := memcachestore.New(connect(t, live.Addr, dead.Addr))
	var wg sync.WaitGroup
	for i := range 300 {
		wg.Go(func() {
			req := window.Request{Key: strconv.Itoa(i), Cost: 1, Limit: 1, Per: time.Hour}
			home, _ := servers.PickServer(windowkey.Of(req))
			if d, err := store.Take(t.Context(), req); d.Allowed != (home.String() == live.Addr) || d.Allowed != (err == nil) {
				t.Errorf("a key on %v: %+v, %v", home, d, err)
			}
		})
	}
	wg.Wait()
}

func TestRoundTrips(t *testing.T) {
	proxy := testserver.NewProxy(t, testserver.Memcached(t).Addr)
	l, _ := storecheck.Limiter(t, memcachestore.New(connect(t, proxy.Addr)), 10, storecheck.Patient)
	if storecheck.Flood(t, l, "key", 1, 15); proxy.Replies.Load() != 2*10+5 {
		t.Errorf("10 admissions and 5 refusals took %d round trips", proxy.Replies.Load())
	}
}

func TestLostReply(t *testing.T) {
	storecheck.NoLeaks(t)
	proxy := testserver.NewProxy(t, testserver.Memcached(t).Addr)
	l, _ := storecheck.Limiter(t, memcachestore.New(connect(t, proxy.Addr)), 5)
	proxy.CutReplies.Store(1)
	if allowed, degraded := storecheck.Flood(t, l, "key", 1, 10); allowed != 5 || degraded != 0 {
		t.Errorf("after a cut reply, %d were allowed and %d degraded", allowed, degraded)
	}
	proxy.MuteReplies.Store(1)
	storecheck.Promptly(t, func() {
		if _, degraded := storecheck.Flood(t, l, "key", 1, 1); degraded != 1 {
			t.Error("a call without an answer was not degraded")
		}
	})
	storecheck.AwaitRecovery(t, l)
}

func TestKeysExpireAfterTheirWindow(t *testing.T) {
	addr := testserver.Memcached(t).Addr
	store := memcachestore.New(connect(t, addr))
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	replies := bufio.NewReader(conn)
	for _, per := range []time.Duration{time.Millisecond, 28 * 24 * time.Hour, 29 * 24 * time.Hour, 365 * 24 * time.Hour} {
		req := window.Request{Cost: 1, Limit: 1, Per: per}
		if _, err := store.Take(t.Context(), req); err != nil {
			t.Fatal(err)
		}
		var seconds time.Duration
		fmt.Fprintf(conn, "mg %s t\r\n", windowkey.Of(req))
		line, _ := replies.ReadString('\n')
		if _, err := fmt.Sscanf(line, "HD t%d", &seconds); err != nil || seconds*time.Second < req.TTL() || seconds*time.Second > req.TTL()+5*time.Second {
			t.Errorf("a key for %v: %q, want about %v", per, line, req.TTL())
		}
	}
}

func TestStoredValues(t *testing.T) {
	client := connect(t, testserver.Memcached(t).Addr)
	set := func(value string) {
		if err := client.Set(&memcache.Item{Key: storecheck.TakenKey, Value: []byte(value)}); err != nil {
			t.Fatal(err)
		}
	}
	set("precious")
	storecheck.ForeignKey(t, memcachestore.New(client))
	if item, err := client.Get(storecheck.TakenKey); err != nil || string(item.Value) != "precious" {
		t.Errorf("someone else's data became %v, %v", item, err)
	}
	set(storecheck.StoredValue())
	storecheck.OpensStoredValue(t, memcachestore.New(client))
}
