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

	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/internal/pause"
)

func (l *Limiter) limit() int {
	limit, _ := l.Status()
	return limit
}

// end reports the last attempt of a call.
func (l *Limiter) end(s *Slot, how End) (queued bool) {
	defer s.Drop()
	return l.Done(s, how, time.Time{})
}

// timeOut reports n timeouts of attempts that had no slot.
func (l *Limiter) timeOut(n int) (queued bool) {
	for range n {
		queued = l.end(new(Slot), TimedOut)
	}
	return queued
}

// turnedOn returns a Limiter whose adaptive limit has just turned on.
func turnedOn(fixedLimit int) *Limiter {
	l := NewLimiter(fixedLimit, true)
	l.timeOut(convincingRun)
	return l
}

// take waits for n slots.
func take(t *testing.T, l *Limiter, n int) []Slot {
	t.Helper()
	slots := make([]Slot, n)
	for i := range slots {
		var err error
		if slots[i], err = l.Wait(t.Context(), Slot{}); err != nil {
			t.Fatal(err)
		}
	}
	return slots
}

// round fills the limiter, and ends all its attempts after took, oldest first.
func round(t *testing.T, l *Limiter, took time.Duration, end End) {
	t.Helper()
	slots := take(t, l, l.limit())
	time.Sleep(took)
	for i := range slots {
		l.end(&slots[i], end)
	}
}

func wantEmpty(t *testing.T, l *Limiter) {
	t.Helper()
	type state struct {
		SlotsHeld, InFlight, Waiting int
		HasTimer                     bool
	}
	if diff := cmp.Diff(state{}, state{l.slotsHeld, l.rule.inFlight, l.line.Len(), l.reviewTimer != nil}); diff != "" {
		t.Errorf("the limiter is not empty: -want +got:\n%s", diff)
	}
}

func TestOnlyARunOfTimeoutsTurnsTheLimitOn(t *testing.T) {
	l := NewLimiter(0, true)
	l.timeOut(5)
	l.end(new(Slot), Answered)
	queued := l.timeOut(5)
	l.end(new(Slot), Unknown)
	if queued || l.isLimiting() {
		t.Errorf("after two runs of five: queued %v, active %v", queued, l.isLimiting())
	}
	if queued := l.timeOut(1); !queued || l.limit() != 4 {
		t.Errorf("after six: queued %v, limit %d", queued, l.limit())
	}
	if plain := NewLimiter(10, false); plain.timeOut(100) || plain.limit() != 10 {
		t.Errorf("without Adaptive, the limit became %d", plain.limit())
	}
}

func TestLimitRisesUntilAnswersAreQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := turnedOn(0)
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
			if round(t, l, step.took, step.end); l.limit() != step.want {
				t.Fatalf("step %d: the limit is %d, want %d", i, l.limit(), step.want)
			}
		}
		wantEmpty(t, l)
	})
}

func TestOneInstantAnswerDoesNotMakeQuickOnesSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := turnedOn(0)
		round(t, l, 20*ms, Answered)
		instant := take(t, l, 1)
		l.end(&instant[0], Answered)
		before := l.limit()
		if round(t, l, 18*ms, Answered); l.limit() <= before {
			t.Errorf("the limit went from %d to %d", before, l.limit())
		}
	})
}

// The answers need not have waited, nor the adaptive limit have been on.
func TestWaitLeavesTimeForTheAnswersSeenUnderMax(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(1, true)
		round(t, l, 100*ms, Answered)
		if got := served(t, l, time.Second, 1050*ms, 1200*ms); !slices.Equal(got, []int{1}) {
			t.Errorf("served %v", got)
		}
	})
}

func TestTimeoutWasNotQueuedIfALaterAttemptWasPrompt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := turnedOn(0)
		slots := take(t, l, 3)
		time.Sleep(10 * ms)
		l.end(&slots[1], Answered)
		time.Sleep(time.Second)
		if l.end(&slots[0], TimedOut) || l.limit() != 5 {
			t.Errorf("an attempt that hung was taken as queued; limit %d", l.limit())
		}
		if !l.end(&slots[2], TimedOut) || l.limit() != 4 {
			t.Errorf("the last attempt was not taken as queued; limit %d", l.limit())
		}
	})
}

func TestAttemptThatOutlivesItsSlotIsNotTakenAsQueued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := turnedOn(0)
		slots := take(t, l, 2)
		for i := range slots {
			slots[i].Share()()
			slots[i].Share()
		}
		wantEmpty(t, l)
		time.Sleep(time.Second)
		l.end(&slots[0], Answered)
		if queued := l.end(&slots[1], TimedOut); queued || l.latency.known() {
			t.Errorf("queued: %v; latency %v", queued, l.latency.mean)
		}
		wantEmpty(t, l)
	})
}

func TestAttemptsUnderWayUndoAFalseAlarmUpToMax(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(20, true)
		slots := take(t, l, 20)
		l.timeOut(convincingRun)
		for i := range slots {
			if want := min(4+i, 20); l.limit() != want {
				t.Errorf("after %d answers, the limit is %d, want %d", i, l.limit(), want)
			}
			l.end(&slots[i], Answered)
		}
		wantEmpty(t, l)
	})
}

func TestLimitGoesOffWithoutTrouble(t *testing.T) {
	for _, fixedLimit := range []int{0, 50} {
		synctest.Test(t, func(t *testing.T) {
			l := turnedOn(fixedLimit)
			time.Sleep(quietTime)
			before := l.limit()
			time.Sleep(time.Nanosecond)
			if before != 4 || l.limit() != fixedLimit {
				t.Errorf("fixed limit %d: the limit went from %d to %d", fixedLimit, before, l.limit())
			}
			if l.isLimiting() != (fixedLimit > 0) {
				t.Errorf("fixed limit %d: calls need a slot: %v", fixedLimit, l.isLimiting())
			}
		})
	}
}

func TestLimitGivesUpUntilMostAttemptsAreAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := turnedOn(0), time.Now()
		take(t, l, 5) // none of the first four ever ends
		if took := time.Since(start); took != trialTime || l.isLimiting() {
			t.Fatalf("the fifth waited %v; active: %v", took, l.isLimiting())
		}
		for _, answers := range []int{50, 150} {
			for range answers {
				l.end(new(Slot), Answered)
			}
			if l.timeOut(100); l.isLimiting() {
				t.Fatalf("it turned on in the trial with %d answers", answers)
			}
			time.Sleep(trialTime)
		}
		if l.timeOut(convincingRun); !l.isLimiting() {
			t.Error("it stayed off after a trial in which most were answered")
		}
	})
}

// hasRoom reports whether a call with the slot kept, which may be the zero Slot, gets one without waiting.
func hasRoom(t *testing.T, l *Limiter, kept Slot) bool {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), ms)
	defer cancel()
	slot, err := l.Wait(ctx, kept)
	slot.Drop()
	return err == nil
}

func TestCallKeepsItsSlotBetweenAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(1, false)
		slot := take(t, l, 1)[0]
		free := slot.Share()
		l.Done(&slot, Unknown, time.Time{})
		free() // too late: it was for the attempt that has ended
		if hasRoom(t, l, Slot{}) {
			t.Error("another call got the slot")
		}
		if !hasRoom(t, l, slot) {
			t.Error("the retry had to wait")
		}
		wantEmpty(t, l)
	})
}

func TestKeptSlotThatWasFreedMustWaitAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(1, false)
		slot := take(t, l, 1)[0]
		l.Done(&slot, Unknown, time.Time{})
		slot.Share()()
		other := take(t, l, 1)[0]
		if hasRoom(t, l, slot) {
			t.Error("two calls had the one slot")
		}
		other.Drop()
		wantEmpty(t, l)
	})
}

// A kept slot has no time of sending. Used as it is, it would yield a latency of centuries.
func TestRetryIsTimedAfterTheLimitHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := turnedOn(0)
		slot := take(t, l, 1)[0]
		l.Done(&slot, Unknown, time.Time{})
		time.Sleep(2 * quietTime)
		if limit := l.limit(); limit != 0 {
			t.Fatalf("the limit is still %d", limit)
		}
		slot, _ = l.Wait(t.Context(), slot)
		time.Sleep(30 * ms)
		l.end(&slot, Answered)
		if l.latency.mean != 30*ms {
			t.Errorf("the latency is %v, want 30ms", l.latency.mean)
		}
		wantEmpty(t, l)
	})
}

// blackHole raises a new limit to over 100, and then has all its attempts time out. From the one that
// completes the run, they share a deadline if shared is set. It also returns how high the limit was.
func blackHole(t *testing.T, shared bool) (l *Limiter, before int) {
	t.Helper()
	l = turnedOn(0)
	for l.limit() < 100 {
		round(t, l, 10*ms, Answered)
	}
	before = l.limit()
	slots := take(t, l, before)
	time.Sleep(time.Second)
	for i := range slots {
		var deadline time.Time
		if shared && i >= convincingRun-1 {
			deadline = time.Now()
		}
		l.Done(&slots[i], TimedOut, deadline)
		slots[i].Drop()
	}
	if l.limit() != minLimit {
		t.Fatalf("the limit fell only to %d", l.limit())
	}
	return l, before
}

// answerOne has a single attempt answered after took.
func answerOne(t *testing.T, l *Limiter, took time.Duration) {
	t.Helper()
	slot := take(t, l, 1)[0]
	time.Sleep(took)
	l.end(&slot, Answered)
}

func TestLimitReturnsToHalfAfterABlackHole(t *testing.T) {
	for _, shared := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			l, before := blackHole(t, shared)
			answerOne(t, l, 10*ms)
			if after := l.limit(); after < before*45/100 {
				t.Errorf("shared deadline %v: the limit was %d, and returned to %d", shared, before, after)
			}
		})
	}
}

// Half of the old limit may still be too high for a server that thrashes.
func TestLimitReturnsToHalfOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _ := blackHole(t, false)
		answerOne(t, l, 10*ms)
		round(t, l, 100*ms, Answered)
		lowered := l.limit()
		if answerOne(t, l, 10*ms); l.limit() > lowered+1 {
			t.Errorf("one prompt answer took the limit from %d to %d", lowered, l.limit())
		}
	})
}

// served lets calls with those deadlines join the line of a limiter with one slot, frees that slot after
// wait, and returns the calls that got the slot, in order. 0 is no deadline.
func served(t *testing.T, l *Limiter, wait time.Duration, deadlines ...time.Duration) (order []int) {
	t.Helper()
	first := take(t, l, 1)
	var wg sync.WaitGroup
	for i, deadline := range deadlines {
		wg.Go(func() {
			ctx := t.Context()
			if deadline > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, deadline)
				defer cancel()
			}
			slot, err := l.Wait(ctx, Slot{})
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
	l.end(&first[0], Unknown)
	wg.Wait()
	wantEmpty(t, l)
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

func TestNewLimitKeepsToOrderOfArrival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if got := served(t, turnedOn(1), time.Second, 500*ms, time.Minute, time.Minute); !slices.Equal(got, []int{1, 2}) {
			t.Errorf("served %v", got)
		}
	})
}

// Cancellations race with slots that are given, and with slots that are freed.
func TestMaxHoldsAndEverySlotComesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(8, true)
		var inFlight, most atomic.Int64
		var wg sync.WaitGroup
		for seed := range uint64(3000) {
			wg.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 1))
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				defer time.AfterFunc(time.Duration(1+rng.IntN(500))*ms, cancel).Stop()
				slot, err := l.Wait(ctx, Slot{})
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
					l.end(&slot, []End{Answered, TimedOut, TimedOut, Unknown}[rng.IntN(4)])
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
		wantEmpty(t, l)
	})
}

// BenchmarkSlotWaiters gives the time for each of n calls that wait together for one slot.
func BenchmarkSlotWaiters(b *testing.B) {
	for _, n := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			for b.Loop() {
				l := NewLimiter(1, false)
				first, _ := l.Wait(context.Background(), Slot{})
				var wg sync.WaitGroup
				for range n {
					wg.Go(func() {
						slot, _ := l.Wait(context.Background(), Slot{})
						l.end(&slot, Answered)
					})
				}
				for waiting := 0; waiting < n; _, waiting = l.Status() {
					runtime.Gosched()
				}
				l.end(&first, Answered)
				wg.Wait()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/waiter")
		})
	}
}
