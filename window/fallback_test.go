package window_test

import (
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/window"
)

// A storeFunc is a Store that answers as a test says.
type storeFunc func(window.Request) (window.Decision, error)

func (f storeFunc) Take(_ context.Context, req window.Request) (window.Decision, error) {
	return f(req)
}

func quiet(o *window.Options) { o.Logger = slog.New(slog.DiscardHandler) }

// failingAfter returns a limiter of 100 an hour, whose store has made one decision and then failed.
func failingAfter(t *testing.T, last window.Decision, cost uint, optFns ...func(*window.Options)) *window.Limiter {
	var err error
	l := newLimiter(t, storeFunc(func(window.Request) (window.Decision, error) { return last, err }), 100, time.Hour, append(optFns, quiet)...)
	_, _ = l.Allow(t.Context(), "key", cost)
	err = errBroken
	return l
}

// room takes all of a key's room, or 1,000.
func room(t *testing.T, l *window.Limiter, key string) (n int) {
	for ; n < 1000; n++ {
		if d, _ := l.Allow(t.Context(), key, 1); !d.Allowed {
			break
		}
	}
	return n
}

func TestFallbackStartsFromTheLastReport(t *testing.T) {
	var (
		seven   = window.Decision{Allowed: true, Remaining: 7}
		refused = window.Decision{Remaining: 2, RetryAfter: 20 * time.Minute}
	)
	for _, tt := range []struct {
		reason        string
		last          window.Decision // about a cost of 10
		fallbackLimit uint
		weighted      bool
		after         time.Duration
		want          int
	}{
		{"what remained", seven, 100, false, 0, 7},
		{"the rest comes at the limit's rate", seven, 100, false, 30 * time.Minute, 57},
		{"under either rule", seven, 100, true, 30 * time.Minute, 57},
		{"up to the limit", seven, 100, false, time.Hour, 100},
		{"a key that was just filled has nothing", window.Decision{Allowed: true}, 100, false, 30 * time.Second, 0},
		{"FallbackLimit caps it", seven, 3, false, 0, 3},
		{"a larger one applies once the report is old", seven, 200, false, time.Hour, 200},
		{"MaxUint allows everything", refused, math.MaxUint, false, 0, 1000},
		{"a refusal holds for its wait", refused, 100, false, 20*time.Minute - 1, 2},
		{"then its cost fits", refused, 100, false, 20 * time.Minute, 10},
		{"and the rest comes evenly", refused, 100, false, 40 * time.Minute, 55},
		{"over two windows at most if it is weighted", refused, 100, true, 50 * time.Minute, 60},
		{"a wait can outlast the window", window.Decision{RetryAfter: 62 * time.Minute}, 100, false, 61 * time.Minute, 0},
		{"but not the counts", window.Decision{RetryAfter: math.MaxInt64}, 100, false, 63 * time.Minute, 100},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := failingAfter(t, tt.last, 10, func(o *window.Options) { o.FallbackLimit, o.Weighted = tt.fallbackLimit, tt.weighted })
			time.Sleep(tt.after)
			if got := room(t, l, "key"); got != tt.want {
				t.Errorf("%s: %d were allowed, want %d", tt.reason, got, tt.want)
			}
			if got := room(t, l, "unknown"); uint(got) != min(tt.fallbackLimit, 1000) {
				t.Errorf("%s: %d were allowed for another key", tt.reason, got)
			}
		})
	}
}

// The store is down for 30 s, back for 2 s, and down again for two windows.
func TestOutageRefusesNobodyWhoIsUnderTheLimit(t *testing.T) {
	for _, weighted := range []bool{false, true} {
		for _, perMinute := range []time.Duration{420, 480, 540} {
			synctest.Test(t, func(t *testing.T) {
				store, start := window.NewMemoryStore(), time.Now()
				l := newLimiter(t, storeFunc(func(req window.Request) (window.Decision, error) {
					at := time.Since(start).Seconds()
					if backBriefly := 150 <= at && at < 152; at >= 120 && !backBriefly {
						return window.Decision{}, errBroken
					}
					return store.Take(t.Context(), req)
				}), 600, time.Minute, quiet, func(o *window.Options) { o.Weighted = weighted })
				refused := 0
				for ; time.Since(start) < 272*time.Second; time.Sleep(time.Minute / perMinute) {
					if d, _ := l.Allow(t.Context(), "key", 1); !d.Allowed {
						refused++
					}
				}
				if refused > 0 {
					t.Errorf("%d a minute, weighted %v: %d were refused", perMinute, weighted, refused)
				}
			})
		}
	}
}

// This is the bound in docs/fleet.md, and a greedy caller reaches it.
func TestFallbackAddsNoMoreThanItsBound(t *testing.T) {
	for _, remaining := range []int{0, 7, 60} {
		synctest.Test(t, func(t *testing.T) {
			l := failingAfter(t, window.Decision{Allowed: true, Remaining: uint(remaining)}, 1)
			added := 0
			for minute := range 60 {
				added += room(t, l, "key")
				if want := min(remaining+100*minute/60, 100); added != want {
					t.Fatalf("told of %d, it has added %d after %d min, want %d", remaining, added, minute, want)
				}
				time.Sleep(time.Minute)
			}
		})
	}
}

func TestFallbacksWaitSuffices(t *testing.T) {
	for seed := range uint64(300) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			last := window.Decision{Allowed: true, Remaining: rng.UintN(30)}
			if seed%3 > 0 {
				last.Allowed, last.RetryAfter = false, time.Duration(1+rng.Int64N(int64(time.Hour)))
			}
			l := failingAfter(t, last, 30, func(o *window.Options) { o.FallbackLimit, o.Weighted = 20+rng.UintN(100), seed%2 == 0 })
			for range 30 {
				cost := 1 + rng.UintN(20)
				if d, _ := l.Allow(t.Context(), "key", cost); !d.Allowed {
					time.Sleep(d.RetryAfter)
					if after, _ := l.Allow(t.Context(), "key", cost); !after.Allowed || d.RetryAfter > 2*time.Hour {
						t.Fatalf("seed %d, cost %d: %+v, and then %+v", seed, cost, d, after)
					}
				}
			}
		})
	}
}

func TestFallbackPassesOnTheStoresWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := failingAfter(t, window.Decision{RetryAfter: time.Minute}, 1)
		time.Sleep(time.Second)
		if d, _ := l.Allow(t.Context(), "key", 1); d != (window.Decision{RetryAfter: 59 * time.Second, Degraded: true}) {
			t.Errorf("got %+v", d)
		}
	})
}

// The store never learns what the fallback has allowed, so it reports that room again.
func TestSecondOutageGetsNoRoomTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := newFaulty(t, 10, func(window.Request) error { return nil })
		outage := func(window.Request) error { return errBroken }
		for _, want := range []int{9, 0} {
			f.fault.Store(nil)
			time.Sleep(time.Second)
			allowed(t, l, 1, 1)
			f.fault.Store(&outage)
			if got := room(t, l, "key"); got != want {
				t.Errorf("%d were allowed, want %d", got, want)
			}
		}
	})
}

func TestReportsThatArriveOutOfOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var down bool
		store := window.NewMemoryStore()
		l := newLimiter(t, storeFunc(func(req window.Request) (window.Decision, error) {
			if down {
				return window.Decision{}, errBroken
			}
			d, err := store.Take(t.Context(), req)
			time.Sleep(time.Duration(1+d.Remaining) * time.Millisecond) // the first answer comes last
			return d, err
		}), 10, time.Hour, quiet)
		var wg sync.WaitGroup
		for range 10 {
			wg.Go(func() { _, _ = l.Allow(t.Context(), "key", 1) })
		}
		wg.Wait()
		down = true
		if got := room(t, l, "key"); got != 0 {
			t.Errorf("%d more were allowed", got)
		}
	})
}

// A roomStore reports the room that a key names after its colon, until it is down.
type roomStore struct{ down bool }

func (s *roomStore) Take(_ context.Context, req window.Request) (window.Decision, error) {
	if s.down {
		return window.Decision{}, errBroken
	}
	_, text, _ := strings.Cut(req.Key, ":")
	remaining, err := strconv.Atoi(text)
	return window.Decision{Allowed: true, Remaining: uint(remaining)}, err
}

// reportKeys uses so many keys, of which 5,000 have no room left. It returns how many of
// those the fallback then refuses, and the heap that the limiter takes.
func reportKeys(tb testing.TB, keys int) (refused int, heap int64) {
	store, before := new(roomStore), testheap.Live()
	l, _ := window.New(store, 100, time.Hour, quiet)
	for i := range keys {
		remaining := 1 + i%99
		if i%(keys/5000) == 0 {
			remaining = 0
		}
		_, _ = l.Allow(tb.Context(), strconv.Itoa(i)+":"+strconv.Itoa(remaining), 1)
	}
	heap, store.down = testheap.Live()-before, true
	for i := 0; i < keys; i += keys / 5000 {
		if d, _ := l.Allow(tb.Context(), strconv.Itoa(i)+":0", 1); !d.Allowed {
			refused++
		}
	}
	runtime.KeepAlive(l)
	return refused, heap
}

func TestReportsAreBoundedAndKeepTheFullestKeys(t *testing.T) {
	if refused, heap := reportKeys(t, 100_000); refused < 4990 || heap > 2<<20 {
		t.Errorf("%d of 5,000 full keys were remembered, in %d bytes", refused, heap)
	}
}

func BenchmarkReportsOfAMillionKeys(b *testing.B) {
	for b.Loop() {
		refused, heap := reportKeys(b, 1_000_000)
		b.ReportMetric(float64(refused), "of-5000-remembered")
		b.ReportMetric(float64(heap), "heap-bytes")
	}
}

func TestOldReportsMakeWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := new(roomStore)
		l := newLimiter(t, store, 100, time.Hour, quiet)
		for i := range 10_000 {
			_, _ = l.Allow(t.Context(), strconv.Itoa(i)+":0", 1)
		}
		_, _ = l.Allow(t.Context(), "early:5", 1)
		store.down = true
		if got := room(t, l, "early:5"); got != 100 {
			t.Errorf("a key with more room than all the others got %d", got)
		}
		time.Sleep(time.Hour)
		store.down = false
		_, _ = l.Allow(t.Context(), "late:5", 1)
		store.down = true
		if got := room(t, l, "late:5"); got != 5 {
			t.Errorf("once the others were old, a key got %d", got)
		}
	})
}
