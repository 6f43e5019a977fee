package memcachestore_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

func TestMain(m *testing.M) { storecheck.Main(m) }

// connect returns a client that would wait far longer than a limiter does.
func connect(t *testing.T, addrs ...string) *memcache.Client {
	client := memcache.New(addrs...)
	client.Timeout, client.MaxIdleConns = 5*time.Second, 20
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestStore(t *testing.T) {
	t.Parallel()
	storetest.Run(t, memcachestore.New(connect(t, testserver.Memcached(t).Addr, testserver.Memcached(t).Addr)))
}

func TestOverLinks(t *testing.T) {
	t.Parallel()
	addr := testserver.Memcached(t).Addr
	storecheck.OverLinks(t, func(t *testing.T, link storecheck.Link) window.Store {
		return memcachestore.New(connect(t, link.Proxies[addr].Addr))
	}, addr)
}

func TestBusyKeyFarBelowItsLimit(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewSlowProxy(t, testserver.Memcached(t).Addr, 5*time.Millisecond)
	var wg sync.WaitGroup
	for range 20 {
		l, _ := storecheck.Limiter(t, memcachestore.New(connect(t, proxy.Addr)), 1_000_000, storecheck.Patient)
		wg.Go(func() {
			if allowed, degraded := storecheck.Flood(t, l, "key", 2, 20); allowed != 40 || degraded != 0 {
				t.Errorf("of 40 calls, %d were allowed and %d degraded", allowed, degraded)
			}
		})
	}
	wg.Wait()
}

// A gated store's first write waits until it is let through.
type gated struct {
	reached, open chan struct{}
	result        chan bool
}

// takeGated starts a call for a key's only room, and returns when that has read the counters.
func takeGated(t *testing.T, addr, key string) gated {
	g, client := gated{make(chan struct{}), make(chan struct{}), make(chan bool)}, connect(t, addr)
	client.Timeout = time.Hour
	hold := sync.OnceFunc(func() { close(g.reached); <-g.open })
	client.DialContext = dialerWith(hold)
	l, _ := window.New(memcachestore.New(client), 1, time.Minute, storecheck.Patient)
	go func() {
		d, _ := l.Allow(t.Context(), key, 1)
		g.result <- d.Allowed
	}()
	<-g.reached
	return g
}

func (g gated) finish() (allowed bool) {
	close(g.open)
	return <-g.result
}

// Two processes read an empty window, on either side of an edge between buckets of 3 s.
func TestRaceAcrossAnEdgeHasOneWinner(t *testing.T) {
	addr := testserver.Memcached(t).Addr
	for _, pastEdge := range []time.Duration{0, 249 * time.Millisecond, 250 * time.Millisecond, 2 * time.Second} {
		for _, earlierWritesFirst := range []bool{true, false} {
			synctest.Test(t, func(t *testing.T) {
				key := fmt.Sprint(pastEdge, earlierWritesFirst)
				time.Sleep(2 * time.Second)
				first := takeGated(t, addr, key)
				time.Sleep(time.Second + pastEdge)
				second := takeGated(t, addr, key)
				if !earlierWritesFirst {
					first, second = second, first
				}
				if a, b := first.finish(), second.finish(); a == b {
					t.Errorf("%v past the edge, earlier writes first %v: both got %v", pastEdge, earlierWritesFirst, a)
				}
			})
		}
	}
}

func TestCountersAgreeWithCounts(t *testing.T) {
	addr := testserver.Memcached(t).Addr
	synctest.Test(t, func(t *testing.T) {
		stores := []window.Store{memcachestore.New(connect(t, addr)), memcachestore.New(connect(t, addr))}
		for _, weighted := range []bool{false, true} {
			var counts window.Counts
			rng, req := rand.New(rand.NewPCG(1, 0)), window.Request{Limit: 100, Per: time.Minute, Weighted: weighted}
			for range 400 {
				time.Sleep(time.Duration(rng.IntN(1500)) * time.Millisecond)
				req.Cost = rng.UintN(6)
				want := counts.Take(req, time.Now())
				if got, err := stores[rng.IntN(2)].Take(t.Context(), req); err != nil || got != want {
					t.Fatalf("%+v: got %+v, %v, want %+v", req, got, err, want)
				}
			}
		}
	})
}

func TestFortyProcessesFitTheDefaultConnections(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewSlowProxy(t, testserver.Memcached(t).Addr, 5*time.Millisecond)
	for process := range 40 {
		l, log := storecheck.Limiter(t, memcachestore.New(connect(t, proxy.Addr)), 1000, storecheck.Patient)
		var wg sync.WaitGroup
		for i := range 30 {
			wg.Go(func() { storecheck.Flood(t, l, strconv.Itoa(i), 1, 1) })
		}
		wg.Wait()
		log.Want(t, 0, 0)
		if n := proxy.Connections.Load(); n > int64(process+1)*20 {
			t.Fatalf("%d processes have %d connections", process+1, n)
		}
	}
}

func TestEightProcesses(t *testing.T) {
	if addr := storecheck.ChildAddr(); addr != "" {
		storecheck.BeOneOfEight(t, memcachestore.New(connect(t, addr)))
		return
	}
	storecheck.EightProcesses(t, testserver.Memcached(t).Addr)
}

func TestOutages(t *testing.T) {
	t.Parallel()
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

func TestAnyDeadServerMeansTheFallback(t *testing.T) {
	live, dead := testserver.Memcached(t), testserver.Memcached(t)
	dead.Kill()
	l, _ := storecheck.Limiter(t, memcachestore.New(connect(t, live.Addr, dead.Addr)), 5, storecheck.Patient)
	if allowed, degraded := storecheck.Flood(t, l, "key", 4, 4); allowed != 5 || degraded != 16 {
		t.Errorf("%d were allowed and %d degraded", allowed, degraded)
	}
}

func TestRoundTrips(t *testing.T) {
	proxy := testserver.NewProxy(t, testserver.Memcached(t).Addr)
	store := memcachestore.New(connect(t, proxy.Addr))
	for range 15 { // in buckets of 18 days, whose edges are far
		if _, err := store.Take(t.Context(), window.Request{Cost: 1, Limit: 10, Per: 365 * 24 * time.Hour}); err != nil {
			t.Fatal(err)
		}
	}
	if proxy.Replies.Load() != 2*10+5 {
		t.Errorf("10 admissions and 5 refusals took %d round trips", proxy.Replies.Load())
	}
}

// A connection that is cut with the reply to a write, which cannot be sent again.
func TestLostWriteCountsOnce(t *testing.T) {
	proxy := testserver.NewProxy(t, testserver.Memcached(t).Addr)
	client := connect(t, proxy.Addr)
	client.DialContext = dialerWith(func() { proxy.CutReplies.Store(1) })
	l, _ := storecheck.Limiter(t, memcachestore.New(client), 100, storecheck.Patient)
	if allowed, degraded := storecheck.Flood(t, l, "key", 1, 110); allowed != 100 || degraded != 1 {
		t.Errorf("%d were allowed and %d degraded, want 100 and 1", allowed, degraded)
	}
}

// dialerWith returns a dialer whose connections call beforeAdd before they create a counter.
func dialerWith(beforeAdd func()) func(context.Context, string, string) (net.Conn, error) {
	return func(_ context.Context, network, addr string) (net.Conn, error) {
		conn, err := net.Dial(network, addr)
		return watchedConn{conn, beforeAdd}, err
	}
}

type watchedConn struct {
	net.Conn
	beforeAdd func()
}

func (c watchedConn) Write(command []byte) (int, error) {
	if bytes.HasPrefix(command, []byte("add ")) {
		c.beforeAdd()
	}
	return c.Conn.Write(command)
}

// counterKey is where format 2 has the bucket of now.
func counterKey(req window.Request) string {
	_, width := req.Buckets()
	sum := sha256.Sum256([]byte(windowkey.Of(req)))
	return fmt.Sprintf("retryquota:2:%x:%d", sum[:16], time.Now().UnixNano()/int64(width))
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
	for _, per := range []time.Duration{24 * time.Hour, 28 * 24 * time.Hour, 29 * 24 * time.Hour, 365 * 24 * time.Hour} {
		req := window.Request{Cost: 1, Limit: 1, Per: per}
		if _, err := store.Take(t.Context(), req); err != nil {
			t.Fatal(err)
		}
		var seconds time.Duration
		fmt.Fprintf(conn, "mg %s t\r\n", counterKey(req))
		line, _ := replies.ReadString('\n')
		if _, err := fmt.Sscanf(line, "HD t%d", &seconds); err != nil {
			t.Fatalf("a key for %v: %q", per, line)
		}
		if ttl := seconds * time.Second; ttl < req.TTL() || ttl > req.TTL()+5*time.Second {
			t.Errorf("a key for %v expires in %v, want about %v", per, ttl, req.TTL())
		}
	}
}

func setter(t *testing.T, client *memcache.Client) func(key, value string) {
	return func(key, value string) {
		if err := client.Set(&memcache.Item{Key: key, Value: []byte(value)}); err != nil {
			t.Fatal(err)
		}
	}
}

func TestForeignDataIsLeftAlone(t *testing.T) {
	for _, key := range []string{storecheck.TakenKey, counterKey(window.Request{Key: "taken", Per: time.Hour})} {
		client := connect(t, testserver.Memcached(t).Addr)
		setter(t, client)(key, "precious")
		storecheck.ForeignKey(t, memcachestore.New(client), key)
		if item, err := client.Get(key); err != nil || string(item.Value) != "precious" {
			t.Errorf("someone else's data became %v, %v", item, err)
		}
	}
}

func TestFormat1(t *testing.T) {
	client := connect(t, testserver.Memcached(t).Addr)
	storecheck.OpensFormat1(t, memcachestore.New(client), setter(t, client))
}

func TestFormat1ThatIsWrittenLater(t *testing.T) {
	client := connect(t, testserver.Memcached(t).Addr)
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Minute) // far from a bucket's edges
		l, _ := storecheck.Limiter(t, memcachestore.New(client), 100, storecheck.Patient)
		storecheck.Flood(t, l, "taken", 1, 1)
		setter(t, client)(storecheck.TakenKey, fmt.Sprintf("rqw1 %d 99 0", time.Now().Unix()/180))
		for range 3 {
			if allowed, degraded := storecheck.Flood(t, l, "taken", 1, 100); allowed != 0 || degraded != 0 {
				t.Errorf("%d more were allowed and %d degraded", allowed, degraded)
			}
			time.Sleep(100 * time.Second)
		}
	})
}

// Each bubble's clock starts at the same time, so a second bubble can be earlier than the first.
func TestClockThatStepsBackMintsNothing(t *testing.T) {
	client := connect(t, testserver.Memcached(t).Addr)
	for _, tt := range []struct {
		per, step time.Duration
		restart   bool
	}{
		{time.Minute, 7 * time.Second, false}, {time.Minute, 7 * time.Second, true}, {time.Minute, time.Minute, true},
		{time.Minute, 70 * time.Second, false}, {time.Minute, time.Hour, false}, {5 * time.Second, 7 * time.Second, false},
	} {
		for _, weighted := range []bool{false, true} {
			store := memcachestore.New(client)
			takeAt := func(at time.Duration, cost uint, want bool) {
				synctest.Test(t, func(t *testing.T) {
					time.Sleep(at)
					req := window.Request{Key: fmt.Sprint(tt), Cost: cost, Limit: 10, Per: tt.per, Weighted: weighted}
					if d, err := store.Take(t.Context(), req); err != nil || d.Allowed != want {
						t.Errorf("%+v, weighted %v, cost %d: %+v, %v", tt, weighted, cost, d, err)
					}
				})
			}
			takeAt(2*time.Hour, 7, true)
			if tt.restart {
				store = memcachestore.New(client)
			}
			takeAt(2*time.Hour-tt.step, 3, true)
			takeAt(2*time.Hour-tt.step, 1, false)
		}
	}
}

// This is the stored format: what it pins must stay readable.
func TestFormat2(t *testing.T) {
	client := connect(t, testserver.Memcached(t).Addr)
	const prefix = "retryquota:2:c8eb82e87393e4cedae4ab62285b0b8e:"
	bucket := time.Now().Unix() / 180
	for age, value := range map[int64]string{0: "3", 5: "4  ", 21: "50"} {
		setter(t, client)(fmt.Sprint(prefix, bucket-age), value)
	}
	l, _ := storecheck.Limiter(t, memcachestore.New(client), 10, storecheck.Patient)
	if allowed, degraded := storecheck.Flood(t, l, "taken", 1, 10); allowed != 3 || degraded != 0 {
		t.Errorf("%d were allowed and %d degraded, want 3 and 0", allowed, degraded)
	}
}

func TestNilClient(t *testing.T) {
	storecheck.RejectsNilClient(t, func() { memcachestore.New(nil) })
}
