package memcachestore_test

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/window"
)

// The tests in this file have a real server and a fake clock; see storecheck.FakeLink.

// newServer starts a server, and returns the way to connect to it as the docs show.
func newServer(t *testing.T) storecheck.ConnectFake {
	addr := testserver.Memcached(t).Addr
	return func(t *testing.T, link *storecheck.FakeLink) window.Store {
		client := memcache.New(addr)
		client.MaxIdleConns, client.DialContext = 20, link.Dial
		t.Cleanup(func() { _ = client.Close() })
		return memcachestore.New(client)
	}
}

func TestHealthyIsNeverDegraded(t *testing.T) {
	t.Parallel()
	storecheck.HealthyIsNeverDegraded(t, newServer(t))
}

func TestOutageRefusesNobodyUnderTheLimit(t *testing.T) {
	t.Parallel()
	storecheck.OutageRefusesNobodyUnderTheLimit(t, newServer(t))
}

func TestShortOutageLosesNoJob(t *testing.T) {
	t.Parallel()
	storecheck.ShortOutageLosesNoJob(t, newServer(t))
}

// callForKeys starts a call for each of n keys, at the given interval. It returns how many were
// degraded, and how long each took.
func callForKeys(t *testing.T, l *window.Limiter, n int, interval time.Duration) (degraded int64, waits []time.Duration) {
	var (
		wg    sync.WaitGroup
		total atomic.Int64
	)
	waits = make([]time.Duration, n)
	for i := range waits {
		wg.Go(func() {
			began := time.Now()
			_, d := storecheck.Flood(t, l, strconv.Itoa(i), 1, 1)
			total.Add(d)
			waits[i] = time.Since(began)
		})
		time.Sleep(interval)
	}
	wg.Wait()
	return total.Load(), waits
}

// With two round trips for a decision and 20 keys at once, the store decides 10 keys in each round trip.
// The test runs alone, since its thousands of goroutines would starve those that wait in real time.
func TestOnlyCallsThatWaitTooLongFallBack(t *testing.T) {
	const maxWait = 1250 * time.Millisecond
	for name, tt := range map[string]struct {
		roundTrip, interval time.Duration
		keys, wantDecided   int
	}{
		"a burst":                 {2 * time.Millisecond, 0, 10_000, 6200},
		"twice too many, for 5 s": {50 * time.Millisecond, time.Second / 400, 2000, 1150},
	} {
		connect := newServer(t)
		storecheck.InFakeTime(t, func(t *testing.T) {
			time.Sleep(time.Minute) // far from a bucket's edges
			l, log := storecheck.Limiter(t, connect(t, &storecheck.FakeLink{RoundTrip: tt.roundTrip}), 5)
			storecheck.Flood(t, l, "before", 1, 1)

			degraded, waits := callForKeys(t, l, tt.keys, tt.interval)
			t.Logf("%s: %d of %d fell back", name, degraded, tt.keys)
			if degraded == 0 || tt.keys-int(degraded) < tt.wantDecided {
				t.Errorf("%s: want the store to decide at least %d, and not all", name, tt.wantDecided)
			}
			if longest := slices.Max(waits); longest != maxWait {
				t.Errorf("%s: the longest wait was %v, want %v", name, longest, maxWait)
			}
			if _, degraded := storecheck.Flood(t, l, "unrelated", 1, 5); degraded > 0 {
				t.Errorf("%s: %d calls for another key were degraded afterwards", name, degraded)
			}
			log.Want(t, 1, 0)
			if !strings.Contains(log.String(), "cannot keep up") {
				t.Errorf("%s: the log is %s", name, log)
			}
		})
	}
}

// The client would wait for far longer than the limiter does.
func TestSilentConnectionIsLeftBehind(t *testing.T) {
	t.Parallel()
	addr := testserver.Memcached(t).Addr
	storecheck.InFakeTime(t, func(t *testing.T) {
		link, client := new(storecheck.FakeLink), connect(t, addr)
		client.DialContext = link.Dial
		l, _ := storecheck.Limiter(t, memcachestore.New(client), 10_000)
		storecheck.Flood(t, l, "a", 1, 1)
		link.Silence()
		if took := storecheck.DegradedFor(t, l); took == 0 || took > 1500*time.Millisecond {
			t.Errorf("it fell back for %v", took)
		}
	})
}

func TestConnectionsToAVanishedServerAreLeftTogether(t *testing.T) {
	t.Parallel()
	connect := newServer(t)
	storecheck.InFakeTime(t, func(t *testing.T) {
		link := &storecheck.FakeLink{RoundTrip: 2 * time.Millisecond}
		l, _ := storecheck.Limiter(t, connect(t, link), 10_000)
		callForKeys(t, l, 20, 0) // leaves 20 connections idle
		link.Silence()
		took := storecheck.DegradedFor(t, l)
		if took == 0 || took > 1500*time.Millisecond {
			t.Errorf("it fell back for %v", took)
		}
	})
}

// Each write here crosses several buckets' edges on its way.
func TestWritersToDifferentBucketsSeeEachOther(t *testing.T) {
	t.Parallel()
	const per = 400 * time.Millisecond
	type call struct{ began, ended time.Time }
	var (
		connect = newServer(t)
		mu      sync.Mutex
		allowed []call
	)
	storecheck.InFakeTime(t, func(t *testing.T) {
		var wg sync.WaitGroup
		for i := range uint64(8) {
			store, rng := connect(t, &storecheck.FakeLink{RoundTrip: 50 * time.Millisecond}), rand.New(rand.NewPCG(i, 0))
			wg.Go(func() {
				for range 40 {
					time.Sleep(time.Duration(rng.Int64N(int64(per)))) // writers that kept in step would all withdraw
					began := time.Now()
					if d, _ := store.Take(t.Context(), window.Request{Cost: 1, Limit: 2, Per: per}); d.Allowed {
						mu.Lock()
						allowed = append(allowed, call{began, time.Now()})
						mu.Unlock()
					}
				}
			})
		}
		wg.Wait()
	})
	for _, first := range allowed {
		inSpan := 0
		for _, other := range allowed {
			if !other.began.Before(first.began) && other.ended.Sub(first.began) <= per {
				inSpan++
			}
		}
		if inSpan > 2 {
			t.Errorf("%d were allowed within one window, at a limit of 2", inSpan)
		}
	}
	if len(allowed) < 10 {
		t.Errorf("only %d were allowed", len(allowed))
	}
}
