package window_test

import (
	"errors"
	"math"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

// The tests in lab/model compare the window with a log of every admission.

func newLimiter(t *testing.T, store window.Store, limit uint, per time.Duration, optFns ...func(*window.Options)) *window.Limiter {
	t.Helper()
	l, err := window.New(store, limit, per, optFns...)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

// allowed returns how many of n calls from each of some goroutines are allowed.
func allowed(t *testing.T, l *window.Limiter, goroutines, n int) int64 {
	var (
		wg    sync.WaitGroup
		count atomic.Int64
	)
	for range goroutines {
		wg.Go(func() {
			for range n {
				if d, err := l.Allow(t.Context(), "key", 1); err != nil {
					t.Error(err)
				} else if d.Allowed {
					count.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return count.Load()
}

func TestMemoryStore(t *testing.T) {
	t.Parallel() // storetest waits in real time
	storetest.Run(t, window.NewMemoryStore())
}

func TestBadArgumentsAreNamed(t *testing.T) {
	for _, per := range []time.Duration{0, -1, math.MaxInt64} {
		if _, err := window.New(nil, 1, per); err == nil || !strings.Contains(err.Error(), "per is") {
			t.Errorf("per %v: %v", per, err)
		}
	}
	if _, err := window.New(nil, 0, time.Second); err == nil || !strings.Contains(err.Error(), "limit") {
		t.Errorf("limit 0: %v", err)
	}
	l := newLimiter(t, window.NewMemoryStore(), 5, time.Hour)
	if err := l.Wait(t.Context(), "key", 6); !errors.Is(err, budget.ErrTooCostly) {
		t.Errorf("a cost above the limit: %v", err)
	}
}

func TestNilStoreLimitsNothing(t *testing.T) {
	for _, store := range []window.Store{nil, (*window.MemoryStore)(nil), (*cache)(nil)} {
		l := newLimiter(t, store, 1, time.Hour)
		if d, _ := l.Allow(t.Context(), "key", 2); !d.Allowed || d.Degraded {
			t.Errorf("%T: %+v", store, d)
		}
	}
}

func TestFloodGetsTheLimitOfEachWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(t, window.NewMemoryStore(), 1000, time.Second)
		for step := range 43 {
			want := int64(0)
			if step%21 == 0 {
				want = 1000
			}
			if got := allowed(t, l, 64, 20); got != want {
				t.Fatalf("%d allowed at step %d, want %d", got, step, want)
			}
			time.Sleep(50 * time.Millisecond)
		}
	})
}

func TestWeighted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(t, window.NewMemoryStore(), 100, time.Minute, func(o *window.Options) { o.Weighted = true })
		first := allowed(t, l, 1, 200)
		time.Sleep(75 * time.Second)
		if second := allowed(t, l, 1, 200); first != 100 || second != 25 {
			t.Errorf("allowed %d and %d, want 100 and 25", first, second)
		}
	})
}

func TestIdleKeysLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, before := window.NewMemoryStore(), testheap.Live()
		l, other := newLimiter(t, store, 1, time.Second), newLimiter(t, store, 1, time.Hour)
		for round := range 2 {
			for i := range 100_000 {
				if d, _ := l.Allow(t.Context(), strconv.Itoa(i), 1); d.Allowed != (round == 0) {
					t.Fatalf("key %d in round %d: %+v", i, round, d)
				}
			}
		}
		live := testheap.Live() - before
		time.Sleep(3 * time.Second)
		allowed(t, other, 1, 1) // a call for another key, even in another kind of window
		if live < 4<<20 || live > 10<<20 {
			t.Errorf("100,000 live keys take %d bytes", live)
		}
		if idle := testheap.Live() - before; idle > 1<<18 {
			t.Errorf("100,000 idle keys take %d bytes", idle)
		}
		runtime.KeepAlive(l)
	})
}

// This is the stored format: what it pins must stay readable.
func TestCountsFormat(t *testing.T) {
	var counts window.Counts
	req := window.Request{Limit: 100, Per: 20 * time.Second}
	for _, second := range []int64{1000, 1002, 1003} {
		req.Cost++
		counts.Take(req, time.Unix(second, 0))
	}
	const stored = "rqw1 1003 3 3 2 0 1"
	if text, _ := counts.MarshalText(); string(text) != stored {
		t.Errorf("stored as %q, want %q", text, stored)
	}

	var read window.Counts
	req.Cost = 96
	if err := read.UnmarshalText([]byte(stored)); err != nil {
		t.Fatal(err)
	}
	if got, want := read.Take(req, time.Unix(1010, 0)), (window.Decision{Remaining: 94, RetryAfter: 13 * time.Second}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for _, text := range []string{"", "7", "rqw1", "rqw1 1 2", "rqw2 1 2 0", "rqw1 1 2 3 4", "rqw1 -1 0 0", "rqw1 1 0 0 ", "rqw1 1 1" + strings.Repeat(" 0", 22)} {
		if read.UnmarshalText([]byte(text)) == nil {
			t.Errorf("%q was read", text)
		}
	}
}
