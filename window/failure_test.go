package window_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

// A faulty store is a MemoryStore behind a fault that can be changed.
type faulty struct {
	store *window.MemoryStore
	fault atomic.Pointer[func(window.Request) error]
	calls atomic.Int64

	mu  sync.Mutex
	log strings.Builder
}

func newFaulty(t *testing.T, limit uint, fault func(window.Request) error, optFns ...func(*window.Options)) (*faulty, *window.Limiter) {
	f := &faulty{store: window.NewMemoryStore()}
	f.fault.Store(&fault)
	return f, newLimiter(t, f, limit, time.Hour, append(optFns, func(o *window.Options) { o.Logger = slog.New(slog.NewTextHandler(f, nil)) })...)
}

func (f *faulty) Take(ctx context.Context, req window.Request) (window.Decision, error) {
	f.calls.Add(1)
	if fault := f.fault.Load(); fault != nil {
		if err := (*fault)(req); err != nil {
			return window.Decision{}, err
		}
	}
	return f.store.Take(ctx, req)
}

func (f *faulty) Write(line []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.Write(line)
}

func (f *faulty) wantLog(t *testing.T, warnings, infos int) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if log := f.log.String(); strings.Count(log, "level=WARN") != warnings || strings.Count(log, "level=INFO") != infos {
		t.Errorf("want %d warnings and %d other lines, got:\n%s", warnings, infos, log)
	}
}

// hang ignores the context, as real clients do.
func hang(t *testing.T) func(window.Request) error {
	return func(window.Request) error {
		<-t.Context().Done()
		return errBroken
	}
}

var errBroken = errors.New("broken")

// decide is Allow for a cost of 1, which must not fail.
func decide(t *testing.T, l *window.Limiter, key string) window.Decision {
	t.Helper()
	d, err := l.Allow(t.Context(), key, 1)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func TestOutageFallsBackAndRecovers(t *testing.T) {
	for name, fault := range map[string]func(*testing.T) func(window.Request) error{
		"error": func(*testing.T) func(window.Request) error { return func(window.Request) error { return errBroken } },
		"panic": func(*testing.T) func(window.Request) error { return func(window.Request) error { panic("boom") } },
		"hang":  hang,
	} {
		synctest.Test(t, func(t *testing.T) {
			f, l := newFaulty(t, 3, func(window.Request) error { return nil })
			_, _ = l.Allow(t.Context(), "connect", 1)
			outage := fault(t)
			f.fault.Store(&outage)
			for i := range 1000 {
				start := time.Now()
				d := decide(t, l, "key")
				if d.Allowed != (i < 3) || !d.Degraded {
					t.Fatalf("%s, call %d: %+v", name, i, d)
				}
				if took := time.Since(start); took > 250*time.Millisecond {
					t.Fatalf("%s, call %d took %v", name, i, took)
				}
				time.Sleep(10 * time.Millisecond)
			}
			f.wantLog(t, 1, 0)
			if f.calls.Load() > 14 {
				t.Errorf("%s: %d calls reached the store in 10 s", name, f.calls.Load())
			}

			f.fault.Store(nil)
			time.Sleep(time.Second)
			if got := allowed(t, l, 1, 10); got != 3 {
				t.Errorf("%s: %d allowed after the outage, want 3", name, got)
			}
			f.wantLog(t, 1, 1)
		})
	}
}

func TestHungCallsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := newFaulty(t, 3, hang(t))
		for range 1000 {
			allowed(t, l, 1, 1)
			time.Sleep(time.Second)
		}
		if n := f.calls.Load(); n > 17 {
			t.Errorf("%d calls are stuck in the store", n)
		}
	})
}

func TestFallbackLimit(t *testing.T) {
	for _, limit := range []uint{0, 7} {
		f, l := newFaulty(t, 100, func(window.Request) error { return errBroken }, func(o *window.Options) { o.FallbackLimit = limit })
		got := allowed(t, l, 8, 10)
		if got != int64(limit) {
			t.Errorf("FallbackLimit %d allowed %d", limit, got)
		}
		if d := decide(t, l, "key"); !d.Degraded || d.RetryAfter <= 0 {
			t.Errorf("FallbackLimit %d refused with %+v", limit, d)
		}
		f.wantLog(t, 1, 0)
	}
}

func TestFallbackCanAllowEverything(t *testing.T) {
	_, l := newFaulty(t, 5, func(window.Request) error { return errBroken }, func(o *window.Options) { o.FallbackLimit = math.MaxUint })
	if got := allowed(t, l, 8, 10); got != 80 {
		t.Errorf("%d of 80 allowed", got)
	}
}

func TestFallbackForgetsAnOutagesKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := newFaulty(t, 5, func(window.Request) error { return errBroken })
		before := testheap.Live()
		for i := range 50_000 {
			_, _ = l.Allow(t.Context(), strconv.Itoa(i), 1)
		}
		during := testheap.Live() - before
		f.fault.Store(nil)
		time.Sleep(3 * time.Hour)
		allowed(t, l, 1, 1)
		if after := testheap.Live() - before; during < 2<<20 || after > 1<<18 {
			t.Errorf("the fallback takes %d bytes during the outage, and %d after it", during, after)
		}
		runtime.KeepAlive(l)
	})
}

func TestContentionIsNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The last caller queues for 1 s, four times the timeout.
		one := make(chan struct{}, 1)
		f, l := newFaulty(t, 600, func(window.Request) error {
			one <- struct{}{}
			time.Sleep(time.Millisecond)
			<-one
			return nil
		})
		if got := allowed(t, l, 1000, 1); got != 600 {
			t.Errorf("%d allowed from a queue, want 600", got)
		}
		f.wantLog(t, 0, 0)

		until := time.Now().Add(200 * time.Millisecond)
		f, l = newFaulty(t, 3, func(window.Request) error {
			if time.Now().Before(until) {
				return window.ErrContended
			}
			return nil
		})
		if got := allowed(t, l, 10, 1); got != 3 {
			t.Errorf("%d allowed after lost races, want 3", got)
		}
		start := time.Now()
		until = start.Add(time.Hour)
		if d := decide(t, l, "new"); d != (window.Decision{RetryAfter: 20 * time.Millisecond}) {
			t.Errorf("when every race is lost: %+v", d)
		}
		if took := time.Since(start); took > 250*time.Millisecond {
			t.Errorf("losing every race took %v", took)
		}
		f.wantLog(t, 0, 0)
	})
}

func TestSlowAnswersDoNotExcuseAHang(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, l := newFaulty(t, 1000, func(req window.Request) error {
			time.Sleep(130 * time.Millisecond)
			if req.Key == "stuck" {
				return hang(t)(req)
			}
			return nil
		})
		var wg sync.WaitGroup // these go on for 13 s
		for range 4 {
			wg.Go(func() { allowed(t, l, 1, 100) })
			time.Sleep(30 * time.Millisecond)
		}
		start := time.Now()
		if d, _ := l.Allow(t.Context(), "stuck", 1); !d.Degraded || time.Since(start) > 1250*time.Millisecond {
			t.Errorf("got %+v after %v", d, time.Since(start))
		}
		wg.Wait()
		time.Sleep(time.Second)
	})
}

func TestLostRacesShareOneWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, l := newFaulty(t, 3, func(window.Request) error { time.Sleep(time.Second); return window.ErrContended })
		start := time.Now()
		if d := decide(t, l, "key"); !d.Degraded || time.Since(start) != 1250*time.Millisecond {
			t.Errorf("got %+v after %v", d, time.Since(start))
		}
		time.Sleep(time.Second)
	})
}

// A sharded store has a shard for each key.
type sharded struct{ *faulty }

func (sharded) Shard(req window.Request) string { return req.Key }

func TestOneDeadShardLeavesTheOthersExact(t *testing.T) {
	for _, fault := range []func(*testing.T) func(window.Request) error{
		hang, func(*testing.T) func(window.Request) error { return func(window.Request) error { return errBroken } },
	} {
		synctest.Test(t, func(t *testing.T) {
			f, _ := newFaulty(t, 5, func(req window.Request) error {
				if req.Key == "dead" {
					return fault(t)(req)
				}
				return nil
			})
			l := newLimiter(t, sharded{f}, 5, time.Hour, func(o *window.Options) { o.Logger = slog.New(slog.NewTextHandler(f, nil)) })
			for i := range 500 {
				for range 1 + i%5 {
					if d, _ := l.Allow(t.Context(), "dead", 1); !d.Degraded {
						t.Fatalf("on the dead shard: %+v", d)
					}
				}
				if d, _ := l.Allow(t.Context(), "live", 1); d.Degraded || d.Allowed != (i < 5) {
					t.Fatalf("call %d on the live shard: %+v", i, d)
				}
				time.Sleep(10 * time.Millisecond)
			}
			f.wantLog(t, 1, 0)
			if !strings.Contains(f.log.String(), "shard=dead") {
				t.Errorf("the warning does not name the shard: %s", &f.log)
			}
		})
	}
}

func TestCallersContextIsNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, l := newFaulty(t, 3, func(window.Request) error { time.Sleep(100 * time.Millisecond); return nil })
		impatient := func() (window.Decision, error) {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
			defer cancel()
			return l.Allow(ctx, "key", 1)
		}
		if d, err := impatient(); !errors.Is(err, context.DeadlineExceeded) || d.Allowed {
			t.Errorf("got %+v, %v", d, err)
		}
		time.Sleep(time.Second)
		f.wantLog(t, 0, 0)

		// A store that does hang is found out, even if no caller stays to see it.
		fault := hang(t)
		f.fault.Store(&fault)
		_, _ = impatient()
		time.Sleep(1100 * time.Millisecond)
		if d, err := impatient(); err != nil || !d.Degraded {
			t.Errorf("got %+v, %v", d, err)
		}
	})
}

func TestForeignKeyDegradesOnlyItself(t *testing.T) {
	f, l := newFaulty(t, 3, func(req window.Request) error {
		if req.Key == "taken" {
			return fmt.Errorf("%w: some-key", window.ErrForeignData)
		}
		return nil
	})
	for range 5 {
		if d, err := l.Allow(t.Context(), "taken", 1); err != nil || !d.Degraded {
			t.Errorf("got %+v, %v", d, err)
		}
	}
	if got := allowed(t, l, 1, 10); got != 3 || !strings.Contains(f.log.String(), "some-key") {
		t.Errorf("%d allowed for another key, with the log %s", got, &f.log)
	}
	f.wantLog(t, 1, 0)
}

func TestDoRunsTheOpOnce(t *testing.T) {
	f, l := newFaulty(t, 3, func(window.Request) error { return nil })
	runs := 0
	if err := l.Do(t.Context(), "key", func(context.Context) error { runs++; return errBroken }); err != errBroken { //nolint:errorlint // it must not be wrapped
		t.Errorf("got %v, want the op's own error", err)
	}
	defer func() {
		if p := recover(); p != "boom" || runs != 2 {
			t.Errorf("recovered %v after %d runs", p, runs)
		}
		f.wantLog(t, 0, 0)
	}()
	_ = l.Do(t.Context(), "key", func(context.Context) error { runs++; panic("boom") })
}

func TestOutsidersStore(t *testing.T) {
	t.Parallel() // storetest waits in real time
	storetest.Run(t, &cache{values: map[string][]byte{}})
}
