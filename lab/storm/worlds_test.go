package storm

import (
	"fmt"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// Holding is a bet, so it may lose in some world. It must do so in under 1% of them.
func TestHoldingInRandomWorlds(t *testing.T) {
	worlds := pick(100, 2000)
	var worse, better atomic.Int64
	t.Run("each", func(t *testing.T) {
		for i := range worlds {
			t.Run(fmt.Sprint(i), func(t *testing.T) {
				t.Parallel()
				name, s := randomWorld(rand.New(rand.NewPCG(2, uint64(i))))
				ours, theirs := Lost.of(Run(t, s, Ours(), 1)), Lost.of(Run(t, s, NoHolding(), 1))
				if clearlyMore(ours, theirs) {
					worse.Add(1)
					t.Logf("%s: %v calls lost, and %v with MaxHold 0", name, ours, theirs)
				} else if clearlyMore(theirs, ours) {
					better.Add(1)
				}
			})
		}
	})
	t.Logf("of %d worlds, holding is clearly worse in %d, and clearly better in %d", worlds, worse.Load(), better.Load())
	if worse.Load() > int64(worlds)/100 || better.Load() < int64(worlds)/20 {
		t.Fail()
	}
}

// clearlyMore reports whether one count is a tenth above another, and beyond chance.
func clearlyMore(a, b float64) bool { return a > 1.1*b && a > b+3*math.Sqrt(b)+3 }

// between returns a number whose logarithm is uniform.
func between[T float64 | time.Duration](rng *rand.Rand, least, most T) T {
	return T(float64(least) * math.Pow(float64(most)/float64(least), rng.Float64()))
}

func randomWorld(rng *rand.Rand) (name string, s Scenario) {
	s = Base()
	s.Latency, s.Attempts = between(rng, 5*ms, 10*sec).Round(ms), oneOf(rng, 2, 3, 3, 3, 5, 10)
	length := between(rng, 100*ms, 20*sec).Round(ms)
	s.Healthy, s.Duration = oneOf(rng, 0, 3*sec+2*s.Latency), length+3*sec

	answer, hint := oneOf(rng, answers[0], answers[0], answers[1]), oneOf(rng, 0, 0, 0, sec, 5*sec)
	err, share := answer.err, oneOf(rng, 0.1, 0.3, 0.6, 0.9, 1, 1, 1)
	if hint > 0 {
		err = retry.After(err, hint)
	}
	shape := oneOf(rng, "once", "once", "flapping", "dead-shard")
	switch shape {
	case "once":
		s.Fault = Fail(err, share)
	case "flapping":
		s.Fault = Fail(err, share).Spells(length/8, length/3)
	default:
		s.Fault = FailCalls(err, min(share, 0.7))
	}

	failure, hangs := oneOf(rng, 2*ms, s.Latency/4, s.Latency), oneOf(rng, 0, 0, 0, 0.15, 1)
	s.Fault = s.Fault.For(length).slowSuccesses(s.Latency/2, s.Latency*3/2).failuresTake(func(luck float64) time.Duration {
		if luck < hangs {
			return time.Hour
		}
		return time.Duration(2 * luck * float64(failure))
	})
	if hangs > 0 {
		s = s.withTimeout(max(3*s.Latency, 200*ms))
	}
	s.Deadline = oneOf(rng, 0, 0, 2*s.Latency+100*ms, 5*s.Latency+sec, 10*s.Latency+5*sec)

	const mostCalls = 3000 // bounds the time that the test takes
	span := s.Healthy + s.Duration
	switch rng.IntN(3) {
	case 0:
		s.Rate = math.Ceil(min(between(rng, 1.0, 2000), mostCalls/span.Seconds()))
	case 1:
		s.Workers = int(between(rng, 1.0, 256))
		s.Workers = max(min(s.Workers, int(mostCalls*s.Latency/span)), 1)
	default:
		s.Calls, s.Healthy = int(between(rng, 10.0, mostCalls)), 0
		s.Workers = s.Calls
	}
	return fmt.Sprintf("rate %v, workers %d, burst %d; %v%% %s, %s, for %v, hint %v, hangs %v; latency %v, of failures %v; %d attempts, deadline %v, healthy %v",
		s.Rate, s.Workers, s.Calls, 100*share, answer.name, shape, length, hint, hangs, s.Latency, failure, s.Attempts, s.Deadline, s.Healthy), s
}
