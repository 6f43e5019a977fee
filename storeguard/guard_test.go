package storeguard_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/storeguard"
)

const timeout = 100 * time.Millisecond

var errBroken = errors.New("broken")

// A rig is a Guard that counts its log lines, and the calls that reach the store.
type rig struct {
	*storeguard.Guard
	slog.Handler
	t                        *testing.T
	warnings, infos, reached atomic.Int64
}

func newRig(t *testing.T, timeout time.Duration) *rig {
	r := &rig{t: t}
	r.Guard = storeguard.New(timeout, slog.New(r))
	return r
}

func (*rig) Enabled(context.Context, slog.Level) bool { return true }
func (r *rig) WithAttrs([]slog.Attr) slog.Handler     { return r }

func (r *rig) Handle(_ context.Context, line slog.Record) error {
	map[slog.Level]*atomic.Int64{slog.LevelWarn: &r.warnings, slog.LevelInfo: &r.infos}[line.Level].Add(1)
	return nil
}

// call makes a call that the store answers with err after d, ignoring its context.
func (r *rig) call(o storeguard.Options, d time.Duration, err error) (waited time.Duration, _ error) {
	start := time.Now()
	_, got := storeguard.Do(r.t.Context(), r.Guard, o, func(context.Context) (int, error) {
		r.reached.Add(1)
		select {
		case <-time.After(d):
		case <-r.t.Context().Done():
		}
		return 0, err
	})
	return time.Since(start), got
}

// up reports whether a call to the shard is answered.
func (r *rig) up(shard string) bool {
	_, err := r.call(storeguard.Options{Shard: shard}, 0, nil)
	return err == nil
}

const never = 1000 * time.Hour

func TestTimeoutLeavesTimeToConnect(t *testing.T) {
	for _, tt := range []struct {
		reason  string
		answers []time.Duration
		want    time.Duration
	}{
		{"the first call has four timeouts to connect", nil, 5 * timeout},
		{"a store nearby needs next to nothing", []time.Duration{4 * timeout, 0}, timeout},
		{"a distant one gets eight of its quickest round trips", []time.Duration{timeout / 10, timeout}, timeout + 8*timeout/10},
		{"but no more than the first call did", []time.Duration{timeout}, 5 * timeout},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, timeout)
			for _, d := range tt.answers {
				if _, err := r.call(storeguard.Options{}, d, nil); err != nil {
					t.Errorf("%s: an answer after %v gave %v", tt.reason, d, err)
				}
			}
			if waited, err := r.call(storeguard.Options{}, never, nil); err == nil || waited != tt.want {
				t.Errorf("%s: %v after %v, want an error after %v", tt.reason, err, waited, tt.want)
			}
			if r.up("") {
				t.Errorf("%s: the store is still up", tt.reason)
			}
		})
	}
}

func TestNoTimeout(t *testing.T) {
	for _, none := range []time.Duration{0, -1, math.MaxInt64} {
		synctest.Test(t, func(t *testing.T) {
			if _, err := newRig(t, none).call(storeguard.Options{}, never, nil); err != nil {
				t.Errorf("timeout %v: %v", none, err)
			}
		})
	}
}

func TestErrorsTakeOnlyTheirShardDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := newRig(t, timeout), storeguard.Options{Shard: "a"}
		for range 10 {
			_, _ = r.call(a, 0, errBroken)
		}
		if r.reached.Load() != 3 {
			t.Errorf("%d calls reached the shard, want 3", r.reached.Load())
		}
		if !r.Failing("a") || r.up("a") {
			t.Error("the broken shard is not down")
		}
		if r.Failing("b") || !r.up("b") {
			t.Error("the other shard is down")
		}
		time.Sleep(storeguard.ProbeInterval)
		for range 2 {
			if !r.up("a") || r.Failing("a") {
				t.Error("the shard is not back")
			}
		}
		if r.warnings.Load() != 1 || r.infos.Load() != 1 {
			t.Errorf("%d warnings and %d other lines", r.warnings.Load(), r.infos.Load())
		}
	})
}

func TestErrorsTogetherCountAsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, timeout)
		for round := range 3 {
			var wg sync.WaitGroup
			for range 8 {
				wg.Go(func() {
					if _, err := r.call(storeguard.Options{}, time.Millisecond, errBroken); !errors.Is(err, errBroken) {
						t.Errorf("round %d: %v", round, err)
					}
				})
			}
			wg.Wait()
		}
		if r.up("") {
			t.Error("three errors in a row left the store up")
		}
		if _, err := r.call(storeguard.Options{Insist: true}, 0, nil); err != nil || !r.up("") {
			t.Errorf("insisting gave %v, or left the store down", err)
		}
	})
}

func TestLateOutcomesAreIgnored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, time.Hour)
		go func() { _, _ = r.call(storeguard.Options{}, time.Millisecond, nil) }()
		synctest.Wait()
		for range 3 {
			_, _ = r.call(storeguard.Options{}, 0, errBroken)
		}
		time.Sleep(2 * time.Millisecond)
		if r.up("") {
			t.Error("an answer from before the outage ended it")
		}
	})
}

func TestCallerLeaves(t *testing.T) {
	for _, tt := range []struct {
		reason      string
		store       func(context.Context) error
		wantFailing bool
	}{
		{"a call that is dropped says nothing", func(ctx context.Context) error {
			caller := storeguard.CallOf(ctx).Caller()
			<-caller.Done()
			return fmt.Errorf("dropped: %w", caller.Err())
		}, false},
		{"one that is answered later is healthy", func(context.Context) error {
			time.Sleep(timeout / 2)
			return nil
		}, false},
		{"one that is never answered is a failure", func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		}, true},
		{"and so is a timeout of the store's own", func(context.Context) error {
			time.Sleep(timeout / 2)
			return context.DeadlineExceeded
		}, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, timeout)
			caller, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			_, err := storeguard.Do(caller, r.Guard, storeguard.Options{}, func(ctx context.Context) (int, error) {
				return 0, tt.store(ctx)
			})
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s: got %v", tt.reason, err)
			}
			time.Sleep(5 * timeout)
			if got := r.Failing(""); got != tt.wantFailing {
				t.Errorf("%s: Failing is %v", tt.reason, got)
			}
		})
	}
}

func TestNilLoggerIsTheDefault(t *testing.T) {
	r := &rig{t: t}
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(r))
	r.Guard = storeguard.New(0, nil)
	if _, err := r.call(storeguard.Options{}, 0, errBroken); !errors.Is(err, errBroken) || r.warnings.Load() != 1 {
		t.Errorf("got %v, and %d warnings", err, r.warnings.Load())
	}
}

func TestStoreThatHasMovedAwayComesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, timeout)
		r.up("") // at once, so the Guard leaves no time to connect
		distant := func(ctx context.Context) (int, error) {
			select {
			case <-time.After(3 * timeout):
				return 0, nil
			case <-ctx.Done():
				return 0, ctx.Err()
			}
		}
		for _, step := range []struct {
			reason   string
			wait     time.Duration
			answered bool
		}{
			{"the first call times out", timeout, false},
			{"the probe's caller waits no longer", timeout, false},
			{"the probe's late answer has brought the store back", 3 * timeout, true},
			{"and it stays", 3 * timeout, true},
		} {
			start := time.Now()
			if _, err := storeguard.Do(t.Context(), r.Guard, storeguard.Options{}, distant); (err == nil) != step.answered || time.Since(start) != step.wait {
				t.Errorf("%s: %v after %v", step.reason, err, time.Since(start))
			}
			time.Sleep(storeguard.ProbeInterval)
		}
	})
}

func TestProbesThatHangStayASecondApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := storeguard.New(250*time.Millisecond, slog.New(slog.DiscardHandler))
		var calls atomic.Int64
		hang := func(ctx context.Context) (int, error) {
			calls.Add(1)
			<-ctx.Done()
			return 0, ctx.Err()
		}
		_, _ = storeguard.Do(t.Context(), g, storeguard.Options{}, hang) // takes the store down

		var callers sync.WaitGroup
		for range 1050 {
			callers.Go(func() { _, _ = storeguard.Do(t.Context(), g, storeguard.Options{}, hang) })
			time.Sleep(10 * time.Millisecond)
		}
		callers.Wait()
		time.Sleep(time.Minute) // the last probe outlasts its caller
		if probes := calls.Load() - 1; probes != 10 {
			t.Errorf("%d probes in 10.5 s", probes)
		}
	})
}

func TestBusyStoreIsWaitedForUpToFiveTimeouts(t *testing.T) {
	type result struct {
		Waited       time.Duration
		Failed, Down bool
		Warnings     int64
	}
	for _, tt := range []struct {
		reason          string
		busyFor, answer time.Duration
		want            result
	}{
		{"a queue that moves is no outage", never, 4 * timeout, result{Waited: 4 * timeout}},
		{"calls that wait too long in it fail alone", never, never, result{Waited: 5 * timeout, Failed: true, Warnings: 1}},
		{"silence counts from the last answer", 2 * timeout, never, result{Waited: 3 * timeout, Failed: true, Down: true, Warnings: 1}},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, timeout)
			r.up("")
			var others sync.WaitGroup
			others.Go(func() { _, _ = r.call(storeguard.Options{}, tt.answer, nil) }) // one warning does for both
			others.Go(func() {
				for d := time.Duration(0); d < min(tt.busyFor, 6*timeout); d += timeout / 2 {
					_, _ = r.call(storeguard.Options{}, timeout/2, nil)
				}
			})
			waited, err := r.call(storeguard.Options{}, tt.answer, nil)
			synctest.Wait()
			if diff := cmp.Diff(tt.want, result{waited, err != nil, r.Down(""), r.warnings.Load()}); diff != "" {
				t.Errorf("%s (-want +got):\n%s", tt.reason, diff)
			}
			others.Wait()
		})
	}
}

func TestDeadline(t *testing.T) {
	for _, tt := range []struct{ timeout, callers, want time.Duration }{
		{timeout, timeout, timeout},
		{timeout, never, 5 * timeout},
		{0, never, never},
	} {
		synctest.Test(t, func(t *testing.T) {
			caller, cancel := context.WithTimeout(t.Context(), tt.callers)
			defer cancel()
			got, _ := storeguard.Do(caller, newRig(t, tt.timeout).Guard, storeguard.Options{}, func(ctx context.Context) (time.Duration, error) {
				deadline, _ := storeguard.CallOf(ctx).Deadline()
				return time.Until(deadline), nil
			})
			if got != tt.want {
				t.Errorf("with a timeout of %v and a deadline in %v: got %v, want %v", tt.timeout, tt.callers, got, tt.want)
			}
		})
	}
}
