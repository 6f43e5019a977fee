package batch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/storeguard"
)

// A doubler is a queue whose batches take a second, unless a job is one of these.
const (
	hangs  = -1
	panics = -2
)

type doubler struct {
	Queue[string, int, int]
	log     sync.Mutex
	batches []string
}

func newDoubler(t *testing.T) *doubler {
	d := new(doubler)
	d.MaxKeys, d.MaxInFlight = 2, 1
	d.Send = func(_ context.Context, groups []*Group[string, int, int]) {
		var batch string
		for _, g := range groups {
			batch += fmt.Sprint(g.Key, g.Jobs)
			for _, job := range g.Jobs {
				g.Results = append(g.Results, 2*job)
			}
		}
		d.log.Lock()
		d.batches = append(d.batches, batch)
		d.log.Unlock()
		time.Sleep(time.Second)
		switch groups[0].Jobs[0] {
		case hangs:
			<-t.Context().Done()
		case panics:
			panic("boom")
		}
	}
	return d
}

// sent returns the batches so far.
func (d *doubler) sent() []string {
	d.log.Lock()
	defer d.log.Unlock()
	return slices.Clone(d.batches)
}

// start submits a job, and returns where its outcome will be.
func (d *doubler) start(ctx context.Context, key string, job int) <-chan string {
	outcome := make(chan string, 1)
	go func() { outcome <- fmt.Sprint(d.Do(ctx, key, job)) }()
	synctest.Wait()
	return outcome
}

func TestBatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, ctx := newDoubler(t), t.Context()
		impatient, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		var got []string
		for _, outcome := range []<-chan string{
			d.start(ctx, "a", 1), d.start(impatient, "a", 2), d.start(ctx, "b", 3), d.start(ctx, "c", 4),
			d.start(ctx, "a", 5), d.start(impatient, "d", 6), d.start(ctx, "b", 7), d.start(ctx, "e", panics),
		} {
			got = append(got, <-outcome)
		}
		const left, panicked = "0 context deadline exceeded", "0 the store's client panicked: boom"
		if want := []string{"2 <nil>", left, "6 <nil>", "8 <nil>", panicked, left, "14 <nil>", panicked}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		if want := []string{"a[1]", "b[3 7]c[4]", "e[-2]a[5]"}; !slices.Equal(d.sent(), want) {
			t.Errorf("the batches were %q, want %q", d.sent(), want)
		}
	})
}

func TestFullBatchesDoNotWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(t)
		d.MaxInFlight = 3
		for _, key := range []string{"a", "a", "b", "c", "d", "e", "f", "g"} {
			d.start(t.Context(), key, 1)
		}
		if want := []string{"a[1]", "b[1]c[1]", "d[1]e[1]"}; !slices.Equal(d.sent(), want) {
			t.Errorf("the batches under way are %q, want %q", d.sent(), want)
		}
		time.Sleep(time.Minute) // for the rest to be answered
	})
}

// guarded is Do as a Limiter calls it.
func (d *doubler) guarded(ctx context.Context, g *storeguard.Guard, key string, job int) error {
	_, err := storeguard.Do(ctx, g, storeguard.Options{}, func(ctx context.Context) (int, error) {
		return d.Do(ctx, key, job)
	})
	return err
}

func newGuard(timeout time.Duration) *storeguard.Guard {
	return storeguard.New(timeout, slog.New(slog.DiscardHandler))
}

// overload starts 2,000 jobs at the given interval, and counts those that call says were answered.
func overload(interval time.Duration, call func(key string) error) int64 {
	var (
		wg       sync.WaitGroup
		answered atomic.Int64
	)
	for i := range 2000 {
		wg.Go(func() {
			if call(fmt.Sprint(i)) == nil {
				answered.Add(1)
			}
		})
		time.Sleep(interval)
	}
	wg.Wait()
	time.Sleep(time.Minute) // for the rest to be answered
	return answered.Load()
}

// Ten times more jobs arrive than can be sent.
func TestOverloadSendsJobsThatCanStillBeAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, g := newDoubler(t), newGuard(2*time.Second)
		answered := overload(50*time.Millisecond, func(key string) error {
			ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
			defer cancel()
			return d.guarded(ctx, g, key, 1)
		})
		if sent := 2 * len(d.sent()); answered < 200 || sent > 210 {
			t.Errorf("about %d were sent, and %d answered", sent, answered)
		}
		if g.Failing("") {
			t.Error("the jobs that were dropped count as failures")
		}
	})
}

func TestHangIsNoticedAfterItsCallerLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, g := newDoubler(t), newGuard(time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		err := d.guarded(ctx, g, "a", hangs)
		time.Sleep(6 * time.Second)
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the caller got %v", err)
		}
		if !g.Failing("") {
			t.Error("the hang was not noticed")
		}
		if got := <-d.start(t.Context(), "a", 1); got != "2 <nil>" {
			t.Errorf("the next job got %s", got)
		}
	})
}

func TestAbandonedBatchesGiveUpTheirTurnWithinABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(t)
		for i := range 2 * maxAbandoned {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			d.start(ctx, "a", hangs)
			later, cancelLater := context.WithTimeout(t.Context(), 2*time.Minute)
			if got := <-d.start(later, "a", 1); (got == "2 <nil>") != (i < maxAbandoned) {
				t.Errorf("behind hung batch %d: %s", i+1, got)
			}
			cancel()
			cancelLater()
		}
	})
}

// Twice as many jobs arrive as can be sent, from callers without a deadline.
func TestBacklogIsShed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, g := newDoubler(t), newGuard(2*time.Second)
		answered := overload(250*time.Millisecond, func(key string) error {
			start := time.Now()
			err := d.guarded(t.Context(), g, key, 1)
			if waited := time.Since(start); waited > 10*time.Second {
				t.Errorf("job %s waited for %v", key, waited)
			}
			return err
		})
		if answered < 950 {
			t.Errorf("%d were answered, where the store had time for 1,000", answered)
		}
		if g.Failing("") {
			t.Error("a store that kept answering counts as failing")
		}
	})
}
