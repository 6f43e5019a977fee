package storecheck

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/window"
)

// A ConnectFake returns a new process's store, on a client of its own that dials through link.
type ConnectFake func(t *testing.T, link *FakeLink) window.Store

// InFakeTime runs test in a bubble, and then waits for the calls that have outlived their callers.
func InFakeTime(t *testing.T, test func(*testing.T)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) }) // after the clients have been closed
		test(t)
	})
}

// HealthyIsNeverDegraded checks a new process with the default timeouts, whose first calls come
// all at once. At 50 ms, Memcached needs over three timeouts for them.
func HealthyIsNeverDegraded(t *testing.T, connect ConnectFake) {
	for _, roundTrip := range []time.Duration{0, 5 * time.Millisecond, 50 * time.Millisecond} {
		InFakeTime(t, func(t *testing.T) {
			time.Sleep(time.Minute) // far from a bucket's edges
			l, log := Limiter(t, connect(t, &FakeLink{RoundTrip: roundTrip}), 1)
			var wg sync.WaitGroup
			for i := range 120 {
				wg.Go(func() {
					if allowed, degraded := Flood(t, l, fmt.Sprint(t.Name(), roundTrip, i), 1, 2); allowed != 1 || degraded != 0 {
						t.Errorf("%v away, key %d: %d were allowed and %d degraded, want 1 and 0", roundTrip, i, allowed, degraded)
					}
				})
			}
			wg.Wait()
			log.Want(t, 0, 0)
		})
	}
}

// perMinute returns a limiter of limit a minute, which logs nothing.
func perMinute(t *testing.T, store window.Store, limit uint, optFns ...func(*window.Options)) *window.Limiter {
	quiet := func(o *window.Options) { o.Logger = slog.New(slog.DiscardHandler) }
	l, err := window.New(store, limit, time.Minute, append(optFns, quiet)...)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

// OutageRefusesNobodyUnderTheLimit checks a process that has called steadily for a minute at
// 70% to 90% of 600 a minute, and goes on while the store is down for 30 s.
func OutageRefusesNobodyUnderTheLimit(t *testing.T, connect ConnectFake) {
	for _, perSecond := range []int{7, 8, 9} {
		InFakeTime(t, func(t *testing.T) {
			link := new(FakeLink)
			l, key := perMinute(t, connect(t, link), 600), fmt.Sprint(t.Name(), perSecond)
			var (
				wg                sync.WaitGroup
				allowed, degraded atomic.Int64
			)
			for i := range 90 * perSecond {
				link.Down.Store(i >= 60*perSecond)
				wg.Go(func() {
					a, d := Flood(t, l, key, 1, 1)
					allowed.Add(a)
					degraded.Add(d)
				})
				time.Sleep(time.Second / time.Duration(perSecond))
			}
			wg.Wait()
			if allowed.Load() != int64(90*perSecond) || degraded.Load() != int64(30*perSecond) {
				t.Errorf("of %d calls, %d were allowed and %d degraded", 90*perSecond, allowed.Load(), degraded.Load())
			}
		})
	}
}

// ShortOutageLosesNoJob has ten workers with deadlines of 35 s wait for 3,000 jobs, which the
// store has room for. It is down for 2 s, in which they use up their FallbackLimit.
func ShortOutageLosesNoJob(t *testing.T, connect ConnectFake) {
	InFakeTime(t, func(t *testing.T) {
		link := new(FakeLink)
		l := perMinute(t, connect(t, link), 3000, func(o *window.Options) { o.FallbackLimit = 30 })
		time.AfterFunc(30*time.Second, func() { link.Down.Store(true) })
		time.AfterFunc(32*time.Second, func() { link.Down.Store(false) })
		var (
			wg   sync.WaitGroup
			lost atomic.Int64
		)
		for range 10 {
			wg.Go(func() {
				for range 300 {
					ctx, cancel := context.WithTimeout(t.Context(), 35*time.Second)
					if err := l.Do(ctx, t.Name(), func(context.Context) error { time.Sleep(200 * time.Millisecond); return nil }); err != nil {
						lost.Add(1)
					}
					cancel()
				}
			})
		}
		wg.Wait()
		if lost.Load() > 0 {
			t.Errorf("%d of 3,000 jobs were lost", lost.Load())
		}
	})
}

// DegradedFor calls for three keys at once, ten times a second for 5 s. It returns the time
// from its start to the end of the last call that was degraded.
func DegradedFor(t *testing.T, l *window.Limiter) time.Duration {
	var (
		wg   sync.WaitGroup
		last atomic.Int64
	)
	for start := time.Now(); time.Since(start) < 5*time.Second; time.Sleep(100 * time.Millisecond) {
		for _, key := range []string{"a", "b", "c"} {
			wg.Go(func() {
				if _, degraded := Flood(t, l, key, 1, 1); degraded > 0 {
					last.Store(int64(time.Since(start)))
				}
			})
		}
	}
	wg.Wait()
	return time.Duration(last.Load())
}
