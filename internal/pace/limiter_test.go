package pace

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

func (w *Limiter) limit() int {
	limit, _ := w.Status()
	return limit
}

// end reports the last attempt of a call.
func (w *Limiter) end(s *Slot, how End) (queued bool) {
	defer s.Drop()
	return w.Done(s, how, time.Time{})
}

// timeOut reports n timeouts of attempts that had no slot.
func (w *Limiter) timeOut(n int) (queued bool) {
	for range n {
		queued = w.end(new(Slot), TimedOut)
	}
	return queued
}

// narrowed returns a window that has just turned on.
func narrowed(most int) *Limiter {
	w := NewLimiter(most, true)
	w.timeOut(convincingRun)
	return w
}

// take waits for n slots.
func take(t *testing.T, w *Limiter, n int) []Slot {
	t.Helper()
	slots := make([]Slot, n)
	for i := range slots {
		var err error
		if slots[i], err = w.Wait(t.Context(), Slot{}); err != nil {
			t.Fatal(err)
		}
	}
	return slots
}

// round fills the window, and ends all its attempts after took, oldest first.
func round(t *testing.T, w *Limiter, took time.Duration, end End) {
	t.Helper()
	slots := take(t, w, w.limit())
	time.Sleep(took)
	for i := range slots {
		w.end(&slots[i], end)
	}
}

func wantEmpty(t *testing.T, w *Limiter) {
	t.Helper()
	if w.held != 0 || w.width.inFlight != 0 || w.line.Len() != 0 || w.reminder != nil {
		t.Errorf("%d slots are held, %d attempts are in flight, and %d wait", w.held, w.width.inFlight, w.line.Len())
	}
}

func TestOnlyARunOfTimeoutsTurnsTheWindowOn(t *testing.T) {
	w := NewLimiter(0, true)
	w.timeOut(5)
	w.end(new(Slot), Answered)
	queued := w.timeOut(5)
	w.end(new(Slot), Unknown)
	if queued || w.active() {
		t.Errorf("after two runs of five: queued %v, active %v", queued, w.active())
	}
	if queued := w.timeOut(1); !queued || w.limit() != 4 {
		t.Errorf("after six: queued %v, limit %d", queued, w.limit())
	}
	if plain := NewLimiter(10, false); plain.timeOut(100) || plain.limit() != 10 {
		t.Errorf("without Adaptive, the limit became %d", plain.limit())
	}
}

func TestWindowWidensUntilAnswersAreQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := narrowed(0)
		for i, step := range []struct {
			took time.Duration
			end  End
			want int
		}{
			{time.Second, TimedOut, 4},
			{10 * ms, Answered, 6}, // it grows only while half of it is in use
			{10 * ms, Answered, 8},
			{12 * ms, Answered, 11},
			{10 * ms, Unknown, 11},
			{15 * ms, Answered, 6},
			{time.Second, TimedOut, 4},
			{500 * ms, Answered, 6}, // so few cannot have queued: the dependency has become slower
			{500 * ms, Answered, 8},
		} {
			if round(t, w, step.took, step.end); w.limit() != step.want {
				t.Fatalf("step %d: the limit is %d, want %d", i, w.limit(), step.want)
			}
		}
		wantEmpty(t, w)
	})
}

func TestOneInstantAnswerDoesNotMakeQuickOnesSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := narrowed(0)
		round(t, w, 20*ms, Answered)
		instant := take(t, w, 1)
		w.end(&instant[0], Answered)
		before := w.limit()
		if round(t, w, 18*ms, Answered); w.limit() <= before {
			t.Errorf("the limit went from %d to %d", before, w.limit())
		}
	})
}

// The answers need not have waited, nor the window have been on.
func TestWaitLeavesTimeForTheAnswersSeenUnderMax(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := NewLimiter(1, true)
		round(t, w, 100*ms, Answered)
		if got := served(t, w, time.Second, 1050*ms, 1200*ms); !slices.Equal(got, []int{1}) {
			t.Errorf("served %v", got)
		}
	})
}

func TestTimeoutWasNotQueuedIfALaterAttemptWasPrompt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := narrowed(0)
		slots := take(t, w, 3)
		time.Sleep(10 * ms)
		w.end(&slots[1], Answered)
		time.Sleep(time.Second)
		if w.end(&slots[0], TimedOut) || w.limit() != 5 {
			t.Errorf("an attempt that hung was taken as queued; limit %d", w.limit())
		}
		if !w.end(&slots[2], TimedOut) || w.limit() != 4 {
			t.Errorf("the last attempt was not taken as queued; limit %d", w.limit())
		}
	})
}

func TestAttemptThatOutlivesItsSlotIsNotTakenAsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := narrowed(0)
		slots := take(t, w, 2)
		for i := range slots {
			slots[i].Share()()
			slots[i].Share()
		}
		wantEmpty(t, w)
		time.Sleep(time.Second)
		w.end(&slots[0], Answered)
		if queued := w.end(&slots[1], TimedOut); queued || w.latency.known() {
			t.Errorf("queued: %v; latency %v", queued, w.latency.mean)
		}
		wantEmpty(t, w)
	})
}

func TestAttemptsUnderWayUndoAFalseAlarmUpToMax(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := NewLimiter(20, true)
		slots := take(t, w, 20)
		w.timeOut(convincingRun)
		for i := range slots {
			if want := min(4+i, 20); w.limit() != want {
				t.Errorf("after %d answers, the limit is %d, want %d", i, w.limit(), want)
			}
			w.end(&slots[i], Answered)
		}
		wantEmpty(t, w)
	})
}

func TestWindowGoesOffWithoutTrouble(t *testing.T) {
	for _, most := range []int{0, 50} {
		synctest.Test(t, func(t *testing.T) {
			w := narrowed(most)
			time.Sleep(quietTime)
			before := w.limit()
			time.Sleep(time.Nanosecond)
			if before != 4 || w.limit() != most || w.active() != (most > 0) {
				t.Errorf("Max %d: the limit went from %d to %d", most, before, w.limit())
			}
		})
	}
}

func TestWindowGivesUpUntilMostAttemptsAreAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, start := narrowed(0), time.Now()
		take(t, w, 5) // none of the first four ever ends
		if took := time.Since(start); took != trialTime || w.active() {
			t.Fatalf("the fifth waited %v; active: %v", took, w.active())
		}
		for _, answers := range []int{50, 150} {
			for range answers {
				w.end(new(Slot), Answered)
			}
			if w.timeOut(100); w.active() {
				t.Fatalf("it turned on in the trial with %d answers", answers)
			}
			time.Sleep(trialTime)
		}
		if w.timeOut(convincingRun); !w.active() {
			t.Error("it stayed off after a trial in which most were answered")
		}
	})
}

// hasRoom reports whether a call with the slot kept, which may be the zero Slot, gets one without waiting.
func hasRoom(t *testing.T, w *Limiter, kept Slot) bool {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), ms)
	defer cancel()
	slot, err := w.Wait(ctx, kept)
	slot.Drop()
	return err == nil
}

func TestCallKeepsItsSlotBetweenAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := NewLimiter(1, false)
		slot := take(t, w, 1)[0]
		free := slot.Share()
		w.Done(&slot, Unknown, time.Time{})
		free() // too late: it was for the attempt that has ended
		if hasRoom(t, w, Slot{}) {
			t.Error("another call got the slot")
		}
		if !hasRoom(t, w, slot) {
			t.Error("the retry had to wait")
		}
		wantEmpty(t, w)
	})
}

func TestKeptSlotThatWasFreedMustWaitAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := NewLimiter(1, false)
		slot := take(t, w, 1)[0]
		w.Done(&slot, Unknown, time.Time{})
		slot.Share()()
		other := take(t, w, 1)[0]
		if hasRoom(t, w, slot) {
			t.Error("two calls had the one slot")
		}
		other.Drop()
		wantEmpty(t, w)
	})
}

// A kept slot has no time of sending. Used as it is, it would yield a latency of centuries.
func TestRetryIsTimedAfterTheLimitHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := narrowed(0)
		slot := take(t, w, 1)[0]
		w.Done(&slot, Unknown, time.Time{})
		time.Sleep(2 * quietTime)
		if limit := w.limit(); limit != 0 {
			t.Fatalf("the limit is still %d", limit)
		}
		slot, _ = w.Wait(t.Context(), slot)
		time.Sleep(30 * ms)
		w.end(&slot, Answered)
		if w.latency.mean != 30*ms {
			t.Errorf("the latency is %v, want 30ms", w.latency.mean)
		}
		wantEmpty(t, w)
	})
}

func TestLimitReturnsToHalfAfterABlackHole(t *testing.T) {
	for _, shared := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			w := narrowed(0)
			for w.limit() < 100 {
				round(t, w, 10*ms, Answered)
			}
			before := w.limit()
			slots := take(t, w, before)
			time.Sleep(time.Second)
			for i := range slots {
				var deadline time.Time
				if shared && i >= convincingRun-1 { // the last timeout of the run is that of a fan-out
					deadline = time.Now()
				}
				w.Done(&slots[i], TimedOut, deadline)
				slots[i].Drop()
			}
			during := w.limit()
			probe := take(t, w, 1)[0]
			time.Sleep(10 * ms)
			w.end(&probe, Answered)
			if after := w.limit(); during != minWidth || after < before*45/100 {
				t.Errorf("shared deadline %v: the limit went from %d to %d, and then to %d", shared, before, during, after)
			}
		})
	}
}

// served lets calls with those deadlines join the line of a window of one, frees its slot after
// wait, and returns the calls that got the slot, in order. 0 is no deadline.
func served(t *testing.T, w *Limiter, wait time.Duration, deadlines ...time.Duration) (order []int) {
	t.Helper()
	first := take(t, w, 1)
	var wg sync.WaitGroup
	for i, deadline := range deadlines {
		wg.Go(func() {
			ctx := t.Context()
			if deadline > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, deadline)
				defer cancel()
			}
			slot, err := w.Wait(ctx, Slot{})
			if err == nil {
				order = append(order, i)
				slot.Drop()
			} else if !errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		})
		synctest.Wait()
	}
	time.Sleep(wait)
	w.end(&first[0], Unknown)
	wg.Wait()
	wantEmpty(t, w)
	return order
}

func TestOrderOfTheLine(t *testing.T) {
	const long = time.Minute
	for _, tt := range []struct {
		why       string
		adaptive  bool
		deadlines []time.Duration
		want      []int
	}{
		{"in order of arrival", true, []time.Duration{long, 0, long}, []int{0, 1, 2}},
		{"a slot that comes too late goes to the next", true, []time.Duration{1100 * ms, long}, []int{1}},
		{"newest first, once a call has run out of time", true, []time.Duration{500 * ms, long, long}, []int{2, 1}},
		{"but not ahead of a call without a deadline", true, []time.Duration{500 * ms, 0, long, long}, []int{1, 3, 2}},
		{"and only for 12 times as long as it waited", true, []time.Duration{70 * ms, long, long}, []int{1, 2}},
		{"a plain semaphore does none of that", false, []time.Duration{500 * ms, 1100 * ms, long}, []int{1, 2}},
	} {
		synctest.Test(t, func(t *testing.T) {
			if got := served(t, NewLimiter(1, tt.adaptive), time.Second, tt.deadlines...); !slices.Equal(got, tt.want) {
				t.Errorf("%s: served %v, want %v", tt.why, got, tt.want)
			}
		})
	}
}

func TestNewWindowKeepsToOrderOfArrival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if got := served(t, narrowed(1), time.Second, 500*ms, time.Minute, time.Minute); !slices.Equal(got, []int{1, 2}) {
			t.Errorf("served %v", got)
		}
	})
}

// Cancellations race with slots that are given, and with slots that are freed.
func TestMaxHoldsAndEverySlotComesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := NewLimiter(8, true)
		var inFlight, most atomic.Int64
		var wg sync.WaitGroup
		for seed := range uint64(3000) {
			wg.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 1))
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				defer time.AfterFunc(time.Duration(1+rng.IntN(500))*ms, cancel).Stop()
				slot, err := w.Wait(ctx, Slot{})
				if err != nil {
					return
				}
				if seed%2 == 0 {
					context.AfterFunc(ctx, slot.Share())
					_ = pause.For(ctx, ms)
				} else {
					if n := inFlight.Add(1); n > most.Load() {
						most.Store(n)
					}
					time.Sleep(ms)
					inFlight.Add(-1)
				}
				if seed%4 != 0 { // the others leave it to their context
					w.end(&slot, []End{Answered, TimedOut, TimedOut, Unknown}[rng.IntN(4)])
					slot.Drop()
				} else {
					cancel()
				}
			})
		}
		wg.Wait()
		synctest.Wait()
		if most.Load() < 2 || most.Load() > 8 {
			t.Errorf("at most %d were in flight, want 2 to 8", most.Load())
		}
		wantEmpty(t, w)
	})
}

// BenchmarkApplicants gives the time for each of n calls that wait together for one slot.
func BenchmarkApplicants(b *testing.B) {
	for _, n := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			for b.Loop() {
				w := NewLimiter(1, false)
				first, _ := w.Wait(context.Background(), Slot{})
				var wg sync.WaitGroup
				for range n {
					wg.Go(func() {
						slot, _ := w.Wait(context.Background(), Slot{})
						w.end(&slot, Answered)
					})
				}
				for waiting := 0; waiting < n; _, waiting = w.Status() {
					runtime.Gosched()
				}
				w.end(&first, Answered)
				wg.Wait()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/waiter")
		})
	}
}
