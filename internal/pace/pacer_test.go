package pace

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/testheap"
)

const ms = time.Millisecond

// pacedAt returns a pacer that keeps to rate for as long as it hears of no answer.
func pacedAt(rate float64) *Pacer {
	p := new(Pacer)
	p.Throttled(new(Call), 0)
	p.rule.rate = rate
	return p
}

func wantNothingLeft(t *testing.T, p *Pacer) {
	t.Helper()
	if p.Waiting() > 0 || p.timer != nil {
		t.Errorf("%d waiters are left, and the timer %v", p.Waiting(), p.timer)
	}
}

// send waits for a turn, and returns how long that took.
func send(t *testing.T, p *Pacer, c *Call) time.Duration {
	t.Helper()
	start := time.Now()
	if err := p.Wait(t.Context(), c, FirstAttempt, time.Hour); err != nil {
		t.Error(err)
	}
	return time.Since(start)
}

func TestRetriesGoFirstAndEachKindInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := pacedAt(10), time.Now()
		at := make([]time.Duration, 6)
		for i, kind := range []Kind{FirstAttempt, FreeRetry, FirstAttempt, FreeRetry, PaidRetry, FirstAttempt} {
			go func() {
				_ = p.Wait(t.Context(), new(Call), kind, time.Hour)
				at[i] = time.Since(start)
			}()
			synctest.Wait()
		}
		time.Sleep(time.Second)
		synctest.Wait()
		if want := []time.Duration{400 * ms, 200 * ms, 500 * ms, 300 * ms, 100 * ms, 600 * ms}; !slices.Equal(at, want) {
			t.Errorf("turns at %v, want %v", at, want)
		}
		wantNothingLeft(t, p)
	})
}

func TestCanceledWaiterLeavesAtOnceAndUsesNoTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(1)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(300*ms, cancel)
		if err := p.Wait(ctx, new(Call), FirstAttempt, time.Hour); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		wantNothingLeft(t, p)
		if took := send(t, p, new(Call)); took != 700*ms {
			t.Errorf("the next call waited %v, want 700ms", took)
		}
	})
}

func TestTooLate(t *testing.T) {
	for _, tt := range []struct {
		why     string
		answers []time.Duration
		longest time.Duration // wait that a call with 1 s may have had
	}{
		{"half, until there is an answer", nil, 500 * ms},
		{"all but the latency", []time.Duration{100 * ms, 100 * ms}, 900 * ms},
		{"answers that vary need more", []time.Duration{50 * ms, 150 * ms}, 750 * ms},
		{"a tenth, however slow the others are", []time.Duration{time.Minute}, 100 * ms},
	} {
		var l latency
		for _, took := range tt.answers {
			l.note(took)
		}
		if err := l.tooLate(tt.longest-1, time.Second); err != nil {
			t.Errorf("%s: just in time, got %v", tt.why, err)
		}
		if err := l.tooLate(tt.longest, time.Second); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: just too late, got %v", tt.why, err)
		}
		if err := l.tooLate(time.Hour, pause.NoDeadline); err != nil {
			t.Errorf("%s: without a deadline, got %v", tt.why, err)
		}
	}
}

// Those whose time runs out must use no turn.
func TestTurnGoesToACallThatCanUseIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(1)
		p.rule.latency.note(300 * ms)
		ctx, cancel := context.WithTimeout(t.Context(), 2200*ms)
		defer cancel()
		errs := make([]error, 5)
		for i := range errs {
			go func() { errs[i] = p.Wait(ctx, new(Call), FirstAttempt, time.Hour) }()
			synctest.Wait()
		}
		if took := send(t, p, new(Call)); took != 2*time.Second {
			t.Errorf("the call behind them waited %v, want 2s", took)
		}
		synctest.Wait()
		if errs[0] != nil {
			t.Errorf("the first call got %v", errs[0])
		}
		for _, err := range errs[1:] {
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a later call got %v", err)
			}
		}
		wantNothingLeft(t, p)
	})
}

func TestFailuresLeaveTheRateAloneUntilThrottlesHaveStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := pacedAt(100), time.Now()
		for p.Rate() == 100 && time.Since(start) < 2*quietTime {
			var c Call
			send(t, p, &c)
			p.Failed(&c)
		}
		if took := time.Since(start); took != quietTime || p.Rate() < 100 {
			t.Errorf("the rate became %v after %v", p.Rate(), took)
		}
	})
}

func TestPatienceGrowsWithWhatAcceptedCallsNeeded(t *testing.T) {
	for needed, want := range map[time.Duration]time.Duration{0: time.Minute, 3 * time.Second: 2 * time.Minute, time.Hour: 10 * time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			var p Pacer
			var lucky, hopeless Call
			p.Throttled(&lucky, 0)
			time.Sleep(needed)
			p.Accepted(&lucky)
			p.Throttled(&hopeless, 0)
			time.Sleep(want - 1)
			before := p.Patient(&hopeless, time.Minute)
			time.Sleep(time.Nanosecond)
			if !before || p.Patient(&hopeless, time.Minute) {
				t.Errorf("after a call that needed %v, patience did not end at %v", needed, want)
			}
			if !p.Patient(&hopeless, math.MaxInt64) {
				t.Error("the longest maxHint overflowed")
			}
			if p.Patient(new(Call), 0) {
				t.Error("a maxHint of 0 was patient")
			}
		})
	}
}

// A timer that fires a millisecond late must give ten turns at 10,000 a second, and one that
// is a second late must not give 10,000.
func TestLateTimerCatchesUpOnlySoFar(t *testing.T) {
	for late, want := range map[time.Duration]int{ms: 10, time.Second: 21} {
		synctest.Test(t, func(t *testing.T) {
			p := pacedAt(10_000)
			now := time.Now()
			for range 100 {
				p.lines.join(turnRequest{joinedAt: now, timeLeft: pause.NoDeadline})
			}
			p.giveTurns(now.Add(late))
			p.timer.Stop()
			if got := 100 - p.Waiting(); got != want {
				t.Errorf("%v late: %d turns, want %d", late, got, want)
			}
		})
	}
}

func TestHintPausesOthersOnlyWhileNothingIsAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(100)
		for i, paused := range []bool{false, false, false, true, true} {
			var c Call
			switch took := send(t, p, &c); {
			case paused && took != time.Second:
				t.Errorf("call %d waited %v, want 1s", i, took)
			case !paused && took > 50*ms:
				t.Errorf("call %d waited %v, want no pause", i, took)
			}
			p.Throttled(&c, 30*time.Second)
		}
		var c Call
		send(t, p, &c)
		p.Accepted(&c)
		if took := send(t, p, new(Call)); took > 50*ms {
			t.Errorf("after a success, a call waited %v", took)
		}
	})
}

func TestLongRunOfThrottlesAtMostHalvesTheRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(100)
		answer := func(throttled bool) {
			var c Call
			if took := send(t, p, &c); took > time.Second {
				t.Errorf("a probe waited %v", took)
			}
			if throttled {
				p.Throttled(&c, 0)
			} else {
				p.Accepted(&c)
			}
		}
		answer(true)
		before := p.Rate()
		answer(false)
		for range 100 {
			answer(true)
		}
		if p.Rate() != 1 {
			t.Errorf("%v probes a second, want 1", p.Rate())
		}
		answer(false)
		if p.Rate() < before/2 {
			t.Errorf("the rate went from %v to %v", before, p.Rate())
		}
	})
}

func TestCallThatIsThrottledAloneGivesTheRateBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(100)
		others := func(n int) {
			for range n {
				var c Call
				send(t, p, &c)
				p.Accepted(&c)
			}
		}
		others(10)
		before := p.Rate()
		var c Call
		for range 20 {
			send(t, p, &c)
			p.Throttled(&c, 0)
			others(1)
		}
		if p.Rate() < before {
			t.Errorf("the rate fell from %v to %v", before, p.Rate())
		}
	})
}

// Of two retryers that share a limit, the one that chance has pushed down must gain on the other.
func TestRateBelowItsMeanRisesFaster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rates []float64
		for _, mean := range []float64{100, 200} {
			p := pacedAt(100)
			p.rule.noise.meanRate, p.rule.usualStreak = mean, 100
			for range 50 {
				var c Call
				send(t, p, &c)
				p.Accepted(&c)
			}
			rates = append(rates, p.Rate())
		}
		if rates[1] < 1.1*rates[0] {
			t.Errorf("the rates rose from 100 to %v", rates)
		}
	})
}

func TestLetsGoWhenThrottlesStop(t *testing.T) {
	for name, interval := range map[string]time.Duration{"busy": ms, "quiet": time.Second, "idle": time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			p, start := pacedAt(100), time.Now()
			p.rule.latency.note(ms)
			for p.Active() && time.Since(start) < quietTime+2*interval {
				time.Sleep(interval)
				var c Call
				send(t, p, &c)
				p.Accepted(&c)
			}
			if p.Active() || p.Rate() != 0 {
				t.Errorf("%s: the rate is still %v after %v", name, p.Rate(), time.Since(start))
			}
			if took := time.Since(start); took < quietTime {
				t.Errorf("%s: pacing ended after only %v", name, took)
			}
		})
	}
}

func TestRateEndsWithoutAnotherAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(100)
		during := p.Rate()
		time.Sleep(time.Hour)
		if during == 0 || p.Rate() != 0 {
			t.Errorf("the rate is %v, and %v an hour later", during, p.Rate())
		}
	})
}

// Cancellations race with turns, and with the end of standing by.
func TestEveryWaiterEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pacedAt(1000)
		var wg sync.WaitGroup
		for seed := range uint64(2000) {
			wg.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 1))
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				defer time.AfterFunc(time.Duration(rng.IntN(2000))*ms, cancel).Stop()
				var c Call
				for kind := FirstAttempt; p.Wait(ctx, &c, kind, time.Hour) == nil && pause.For(ctx, ms) == nil; kind = FreeRetry {
					if seed%5 != 0 {
						p.Accepted(&c)
						return
					}
					p.Throttled(&c, 0)
				}
			})
		}
		wg.Wait()
		wantNothingLeft(t, p)
	})
}

// BenchmarkWaiters gives the time and the heap for each of n calls that wait together and are then served.
func BenchmarkWaiters(b *testing.B) {
	for _, n := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			var heap int64
			for b.Loop() {
				b.StopTimer()
				p, before := pacedAt(minRate), testheap.Live()
				b.StartTimer()
				var wg sync.WaitGroup
				for range n {
					wg.Go(func() { _ = p.Wait(context.Background(), new(Call), FirstAttempt, time.Hour) })
				}
				for p.Waiting() < n {
					runtime.Gosched()
				}
				b.StopTimer()
				heap = testheap.Live() - before
				b.StartTimer()
				p.update(func(time.Time) { p.rule.rate = maxRate })
				wg.Wait()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/waiter")
			b.ReportMetric(float64(heap)/float64(n), "heap-B/waiter")
		})
	}
}
