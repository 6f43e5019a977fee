package storm

import (
	"context"
	"fmt"
	"math"
	"testing"
	"time"
)

// This file has worlds that look like an overload or a limit, but in which slowing down cannot help.

// lognormal spreads the time of each answer as real servers do. The median stays, and one answer
// in 40 takes over 2.7 times as long.
func (f Fault) lognormal() Fault {
	return func() server {
		even := f()
		return func(r request) (time.Duration, error) {
			took, err := even(r)
			deviations := math.Sqrt2 * math.Erfinv(2*r.call.draw(forLatency, r.attempt)-1)
			return time.Duration(float64(took) * math.Exp(deviations/2)), err
		}
	}
}

// frozenFor delays every answer until the server thaws, after length. It then has room for all.
func (f Fault) frozenFor(length time.Duration) Fault {
	return func() server {
		thawed := f()
		return func(r request) (time.Duration, error) {
			took, err := thawed(r)
			if r.now >= 0 {
				took += max(length-r.now, 0)
			}
			return took, err
		}
	}
}

// inFanOuts makes each call wait for the next multiple of period. The calls that begin then share a deadline.
func (c Contender) inFanOuts(period, deadline time.Duration) Contender {
	return Contender{c.Name, func(s Scenario) retryFunc {
		call := c.new(s)
		return func(ctx context.Context, attempt func(context.Context) error) error {
			start := time.Now().Truncate(period).Add(period)
			time.Sleep(time.Until(start))
			ctx, cancel := context.WithDeadline(ctx, start.Add(deadline))
			defer cancel()
			return call(ctx, attempt)
		}
	}}
}

// losesAtMost requires on to lose at most factor times as many calls as off.
func (t *trial) losesAtMost(factor float64, on, off Contender) {
	t.Helper()
	ours, theirs := t.run(on).Mean(Lost), t.run(off).Mean(Lost)
	t.note("lost %.0f of %.0f (without Adaptive %.0f)", ours, t.run(on).Mean(Calls), theirs)
	t.atMost(Lost, ours, factor*theirs)
}

// The slowest calls of a fan-out time out together, after all the others have been answered.
func TestAdaptiveIgnoresTheStragglersOfAFanOut(t *testing.T) {
	s := looping(100, pick(time.Minute, 10*time.Minute), Fault(healthy).lognormal()).withHealthy(0).withLatency(300 * ms)
	try(t, "100 calls every 2 s", s, func(t *trial) {
		t.losesAtMost(1, Adaptive().inFanOuts(2*sec, 800*ms), Ours().inFanOuts(2*sec, 800*ms))
	})
}

// A stall turns the limit on. The ordinary spread of the answers must not keep it low afterwards.
func TestAdaptiveRecoversFromAStall(t *testing.T) {
	s := stream(100, 150*sec, Fault(healthy).lognormal().frozenFor(2500*ms)).withHealthy(2 * sec).withLatency(500 * ms).withDeadline(sec)
	try(t, "100 calls/s of 500 ms", s, func(t *trial) {
		t.seeds = 5
		t.losesAtMost(1.25, Adaptive(), Ours())
	})
}

// The rate falls until the throttles are taken for noise. That must be before the line outgrows the deadlines.
// At higher rates it often is not, and calls are lost in the first seconds.
func TestAdaptiveTakesRandomThrottlesForNoise(t *testing.T) {
	for _, rate := range []float64{20, 100} {
		s := stream(rate, 120*sec, Fail(ErrThrottled, 0.1)).withHealthy(0).withDeadline(2 * sec)
		try(t, fmt.Sprint(rate, " calls/s"), s, func(t *trial) { t.losesAtMost(1, Adaptive(), Ours()) })
	}
}
