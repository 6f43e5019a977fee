package memcachestore_test

import (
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
func TestOnlyCallsThatWaitTooLongFallBack(t *testing.T) {
	t.Parallel()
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

func TestConnectionsToAVanishedServerAreLeftTogether(t *testing.T) {
	t.Parallel()
	connect := newServer(t)
	storecheck.InFakeTime(t, func(t *testing.T) {
		link := &storecheck.FakeLink{RoundTrip: 2 * time.Millisecond}
		l, _ := storecheck.Limiter(t, connect(t, link), 10_000)
		callForKeys(t, l, 20, 0) // leaves 20 connections idle
		link.Silence()
		took := storecheck.DegradedFor(t, l)
		t.Log(took)
		if took == 0 || took > 1500*time.Millisecond {
			t.Errorf("it fell back for %v", took)
		}
	})
}
