package storm

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// losesNoMore requires that holding loses no more calls than MaxHold 0, beyond noise.
func losesNoMore(t *trial) {
	ours, theirs := t.compare(Lost, NoHolding())
	t.atMost(Lost, ours, theirs+noise(theirs))
}

var answers = []struct {
	name string
	err  error
}{{"503s", ErrUnavailable}, {"throttles", ErrThrottled}}

func TestNoHarmWhenRetriesWork(t *testing.T) {
	for _, answer := range answers {
		for _, percent := range []float64{60, 90, 100} {
			for _, rate := range []float64{20, 500} {
				s := stream(rate, 20*sec, FailFirstAttempts(answer.err, percent/100))
				if rate > 100 {
					s = s.shortened(2*sec, 4*sec)
				}
				try(t, fmt.Sprintf("%s-%v%%-rate%v", answer.name, percent, rate), s, losesNoMore)
			}
		}
		slow := stream(100, 6*sec, FailFirstAttempts(answer.err, 1).For(3*sec)).withLatency(300 * ms).withHealthy(0)
		try(t, answer.name+"-100%-slow-and-cold", slow, losesNoMore)
	}
}

func TestNoHarmToFanOuts(t *testing.T) {
	for _, calls := range []int{100, 2000} {
		for _, percent := range []float64{10, 30} {
			name, s := fmt.Sprintf("%d-%v%%", calls, percent), fanOut(calls, Fail(ErrUnavailable, percent/100))
			try(t, name, s, losesNoMore)
			try(t, name+"-deadline", s.withDeadline(300*ms), losesNoMore)
			try(t, name+"-maxwait", s.withMaxWait(30*sec), losesNoMore)
		}
	}
}

// A hold must not use up the time that a slow success needs.
func TestNoHarmNearADeadline(t *testing.T) {
	for name, fault := range map[string]Fault{
		"first-attempts": FailFirstAttempts(ErrUnavailable, 1),
		"blip":           down().For(60 * ms),
	} {
		try(t, name, fanOut(30, fault.quickFailures()).withLatency(600*ms).withDeadline(sec), losesNoMore)
	}
	blips := down().Spells(80*ms, 2*sec).quickFailures()
	try(t, "stream", stream(200, 10*sec, blips).withLatency(700*ms).withDeadline(sec), func(t *trial) {
		// A last attempt is no probe, so a few of the 2,000 calls wait for a success until it is too late.
		ours, theirs := t.compare(Lost, NoHolding())
		t.atMost(Lost, ours, theirs+max(noise(theirs), 6))
	})
}

func TestNoHarmToABurstThatNeedsEveryAttempt(t *testing.T) {
	notReady := failIf(ErrUnavailable, func(r request) bool { return r.attempt < 3 })
	try(t, "16-calls", fanOut(16, notReady), losesNoMore)
}

func TestNoHarmToWorkers(t *testing.T) {
	for name, fault := range map[string]Fault{
		"half-of-attempts": Fail(ErrUnavailable, 0.5),
		"30%-of-calls":     FailCalls(ErrUnavailable, 0.3),
	} {
		try(t, name, looping(16, 30*sec, fault).shortened(sec, 6*sec), func(t *trial) {
			losesNoMore(t)
			ours, theirs := t.compare(Successes, NoHolding())
			t.atMost(Figure{Name: "the successes forgone"}, theirs-ours, max(noise(theirs), theirs/50)) // last attempts wait a little
		})
	}
	try(t, "10-attempts", looping(20, 15*sec, down().For(5*sec)).withAttempts(10).shortened(2*sec, 7*sec), losesNoMore)
}

func TestNoHarmAtSteadyErrors(t *testing.T) {
	for _, rate := range []float64{5, 50, 500} {
		calls := pick(4000, 30000.0)
		s := stream(rate, time.Duration(calls/rate)*sec, Fail(ErrUnavailable, 0.1))
		try(t, fmt.Sprint("rate", rate), s, func(t *trial) {
			losesNoMore(t)
			// A last attempt waits for the next success, which takes a while at a low rate.
			p99 := latency("all calls", 99, everyCall)
			ours, theirs := t.compare(p99, NoHolding())
			t.atMost(p99, ours, max(1.1*theirs, 500/rate))
		})
	}
}

func TestNoHarmWithHints(t *testing.T) {
	for _, answer := range answers {
		comeBack := Fail(retry.After(answer.err, 5*sec), 1).For(5 * sec)
		try(t, answer.name+"-rate10", stream(10, 15*sec, comeBack), losesNoMore)
		try(t, answer.name+"-rate200", stream(200, 15*sec, comeBack), losesNoMore)
		try(t, answer.name+"-workers", looping(20, 8*sec, comeBack).withLatency(50*ms), losesNoMore)
		try(t, answer.name+"-fan-out", fanOut(30, comeBack), losesNoMore)
	}
}

// No success can show that the server is back until the first retry has run for 5 s.
func TestNoHarmToLongCallsCutOffTogether(t *testing.T) {
	pause := Figure{"the longest wait for a retry, s", 1, percentile(100, everyCall, func(c call) float64 { return c.longestPause.Seconds() })}
	try(t, "30-calls", fanOut(30, FailFirstAttempts(ErrUnavailable, 1)).withLatency(5*sec), func(t *trial) {
		losesNoMore(t)
		ours, _ := t.compare(pause, NoHolding())
		t.atMost(pause, ours, 1.2)
	})
}

func TestNoHarmOnAGrid(t *testing.T) {
	for i := range pick(24, 200) {
		name, s := gridScenario(rand.New(rand.NewPCG(1, uint64(i))))
		try(t, fmt.Sprintf("%03d-%s", i, name), s, losesNoMore)
	}
}

func oneOf[T any](rng *rand.Rand, values ...T) T { return values[rng.IntN(len(values))] }

func gridScenario(rng *rand.Rand) (name string, s Scenario) {
	answer := oneOf(rng, answers...)
	percent := oneOf[float64](rng, 5, 20, 40, 60, 80, 95, 100, 100)
	length := oneOf(rng, 100*ms, 500*ms, sec, 2*sec, 3*sec, 6*sec, 12*sec)
	s = Base()
	s.Fault, s.Duration = Fail(answer.err, percent/100).For(length), length+3*sec
	s.Attempts = oneOf(rng, 2, 3, 3, 5, 10)
	s.Latency = oneOf(rng, 2*ms, 10*ms, 50*ms, 300*ms)
	s.Healthy = oneOf(rng, 0, pick(2*sec, s.Healthy))
	if rng.IntN(2) == 0 {
		s.Rate = oneOf[float64](rng, 3, 10, 30, 100, 300, pick(300, 1000.0))
		name = fmt.Sprint("rate", s.Rate)
	} else {
		s.Workers = oneOf(rng, 1, 2, 4, 16, 64)
		mostPerSecond := pick[time.Duration](300, 2000) // bounds the time that the test takes
		s.Latency = max(s.Latency, (time.Duration(s.Workers) * sec / mostPerSecond).Truncate(ms))
		name = fmt.Sprint("workers", s.Workers)
	}
	return fmt.Sprintf("%s-%v%%%s-for%v-attempts%d-latency%v-healthy%v", name, percent, answer.name, length, s.Attempts, s.Latency, s.Healthy), s
}
