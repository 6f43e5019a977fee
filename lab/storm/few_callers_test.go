package storm

import (
	"fmt"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// patient has the options that the docs give to a tool that should keep trying for 15 s.
func (s Scenario) patient() Scenario {
	return s.withAttempts(5).withOption(func(o *retry.StandardOptions) { o.BaseDelay, o.MaxHold = sec, 15*sec })
}

// countingDown answers 503 until length has passed, and says how much of it is left.
func countingDown(length time.Duration) Fault {
	return func() server {
		return func(r request) (time.Duration, error) {
			if r.now < 0 || r.now >= length {
				return r.latency, nil
			}
			return r.latency, retry.After(ErrUnavailable, length-r.now)
		}
	}
}

// losesAtMost is the goal of losing no more than that many calls, under each of the contenders.
func losesAtMost(calls float64, contenders ...Contender) func(*trial) {
	return func(t *trial) {
		for _, c := range contenders {
			lost := t.run(c).Mean(Lost)
			t.note("%s loses %.6g", c.Name, lost)
			t.atMost(Figure{Name: "calls lost under " + c.Name}, lost, calls)
		}
	}
}

func TestOneCallRidesOutARestart(t *testing.T) {
	for length := 200 * ms; length < 2*sec; length += 100 * ms {
		try(t, length.String(), fanOut(1, down().For(length)), losesAtMost(0, adapters()...))
	}
}

func TestFewCallersRideOutRestarts(t *testing.T) {
	restarts := down().Spells(1500*ms, 30*sec)
	for name, tt := range map[string]struct {
		scenario Scenario
		mostLost float64
	}{
		"rate0.2":       {stream(0.2, pick[time.Duration](50, 200)*30*sec, restarts), 1},
		"rate2":         {stream(2, pick[time.Duration](10, 20)*30*sec, restarts), 1},
		"rate20":        {stream(20, pick[time.Duration](2, 20)*30*sec, restarts), 1},
		"1-worker":      {looping(1, pick[time.Duration](2, 10)*30*sec, restarts).withLatency(pick(100*ms, 10*ms)), 0},
		"4-workers":     {looping(4, pick[time.Duration](2, 4)*30*sec, restarts).withLatency(pick(200*ms, 10*ms)), 0},
		"200-processes": {stream(500, 5*sec, down().For(1500*ms)).withProcesses(200).shortened(sec, 2*sec), 0},
		"long-MaxHold":  {fanOut(10, down().For(10*sec)).withMaxHold(15 * sec), 0},
		// The attempts are so far apart that the gate forgets each failure before the next.
		"slow-failures": {fanOut(1, down().For(14*sec)).withLatency(6 * sec).withMaxHold(15 * sec), 0},
	} {
		try(t, name, tt.scenario, losesAtMost(tt.mostLost, adapters()...))
	}
}

func TestAWaitThatCountsDownIsBelieved(t *testing.T) {
	dated := through("retryhttp with a date", overHTTP(func(wait time.Duration) string { return asDate(wait + sec - 1) }))
	try(t, "rate20", stream(20, 30*sec, countingDown(30*sec)), losesAtMost(0, append(adapters(), dated)...))
}

func TestAWaitThatDoesNotFitSlowsALoop(t *testing.T) {
	throttled := Fail(retry.After(ErrThrottled, 3*sec), 1).For(sec)
	try(t, "16-workers", looping(16, 2*sec, throttled).withDeadline(2*sec).shortened(100*ms, 1100*ms), losesAtMost(400, adapters()...))

	// A secondary needs 200 ms of the 400.
	try(t, "failover", stream(100, 5*sec, askingToWait(30*sec)).withDeadline(400*ms), func(t *trial) {
		longest := FailureLatency(100)
		got := t.run(Ours()).Mean(longest)
		t.note("%s %.0f", longest.Name, got)
		t.atMost(longest, got, 200)
	})
}

func TestBesideGoRetryableHTTP(t *testing.T) {
	ours := through("retryhttp", overHTTP(inSeconds))
	for _, callers := range []int{1, 5, 20, 100, 500} {
		for _, length := range []time.Duration{sec, 3 * sec, 6 * sec, 10 * sec} {
			try(t, fmt.Sprint(callers, "-callers-", length), fanOut(callers, down().For(length)).patient(), func(t *trial) {
				losesAtMost(0, ours, goRetryableHTTP())(t)
				load, theirs := t.run(ours).Mean(Load), t.run(goRetryableHTTP()).Mean(Load)
				t.note("%s %.2f (theirs %.2f)", Load.Name, load, theirs)
				if callers >= 20 && length >= 3*sec {
					t.atMost(Load, load, theirs)
				}
			})
		}
	}
}

// Saving the last attempt has a price in these worlds, and the price is bounded.
func TestPricesOfSavingTheLastAttempt(t *testing.T) {
	try(t, "one-worker", batch(1, 20_000, Fail(ErrUnavailable, 0.1)), func(t *trial) { t.within(AllDone, 1.15, NoHolding()) })

	// A hold that ran out would take 2 s.
	endsSoon := func(t *trial) {
		t.seeds = 20
		for _, result := range t.run(Ours()) {
			t.atMost(AllDone, AllDone.of(result), 1)
		}
		t.note("%s %.2f", AllDone.Name, t.run(Ours()).Mean(AllDone))
	}
	try(t, "fan-out", fanOut(30, Fail(ErrUnavailable, 0.1)), endsSoon)
	try(t, "blip", fanOut(5, down().For(100*ms)), endsSoon)

	slowAnyway := stream(200, 4*sec, down().For(sec)).withLatency(60 * ms).withTimeout(100 * ms)
	try(t, "answers-near-the-timeout", slowAnyway, losesAtMost(3, Ours()))
	try(t, "answers-near-the-timeout-cold", slowAnyway.withHealthy(0), losesAtMost(3, Ours()))
	for _, mean := range []time.Duration{150 * ms, 200 * ms, 300 * ms} {
		someSlow := down().For(1500*ms).quickFailures().slowSuccesses(mean/2, mean*3/2)
		try(t, fmt.Sprint("some-answers-are-slow-", mean), stream(300, 2*sec, someSlow).withHealthy(5*sec).withTimeout(500*ms), func(t *trial) {
			t.seeds = 5
			losesAtMost(6, Ours())(t) // the first few spend their attempts, since AttemptTimeout is short
		})
	}
	try(t, "long-restart", stream(50, 12*sec, down().For(8*sec)).withTimeout(sec).withMaxHold(10*sec), losesAtMost(3, Ours()))
}

// backlog is 400 calls a second of 50 ms, with an AttemptTimeout of 500 ms. After a restart of 1.5 s
// they go to a pool of workers that is that busy, and that works on requests that have timed out.
func backlog(processes int, percentBusy int) Scenario {
	pool := workerPool(400*50/1000*100/percentBusy, false, 0)
	return stream(400, 15*sec, down().Then(1500*ms, pool)).withLatency(50*ms).withTimeout(500*ms).withProcesses(processes).
		shortened(2*sec, 5*sec)
}

func TestTheBacklogDoesNotSwampTheServer(t *testing.T) {
	for _, busy := range pick([]int{70, 90}, []int{60, 70, 80, 90}) {
		for _, processes := range []int{1, 10} {
			try(t, fmt.Sprintf("%d-processes-%d%%", processes, busy), backlog(processes, busy), func(t *trial) {
				contenders := adapters()
				if !*full && busy != 90 {
					contenders = contenders[:1]
				}
				withoutHolding := t.run(NoHolding()).Mean(Lost)
				t.note("MaxHold 0 loses %.6g", withoutHolding)
				losesAtMost(withoutHolding, contenders...)(t)
			})
		}
		// No process of a large fleet sees enough answers in time. The docs tell it to hold for less.
		for _, processes := range []int{25, 50, 200} {
			name, s := fmt.Sprintf("%d-processes-%d%%", processes, busy), backlog(processes, busy)
			try(t, name+"-advised", s.withMaxHold(500*ms), losesNoMore)
			if *full {
				try(t, name, s, func(t *trial) { t.compare(Lost, NoHolding()) })
			}
		}
	}
}

// The successes of a server that is shutting down keep ending the run of failures, and the
// restart's own failures make it look as if calls often fail.
func TestWorkersRideOutAGracefulRestart(t *testing.T) {
	graceful := down().For(sec).quickFailures().slowSuccesses(10*ms, 200*ms)
	for _, workers := range []int{4, 10, 12, 16, 20, 30} {
		try(t, fmt.Sprint(workers), looping(workers, 1200*ms, graceful).withHealthy(3*sec), func(t *trial) {
			t.seeds = pick(10, 100)
			losesAtMost(0, Ours())(t)
		})
	}
}

// If the first restart raised the bar for being down, all workers would reach their last attempts
// in the second. None could then probe, and they would wait out the whole hold.
func TestAnEarlierRestartDoesNotStallWorkers(t *testing.T) {
	blips := down().Spells(100*ms, 8*sec).quickFailures().slowSuccesses(10*ms, 30*ms)
	try(t, "12-workers", looping(12, 9*sec, blips).withHealthy(sec), func(t *trial) {
		t.seeds = 5
		longest := SuccessLatency(100)
		got := t.run(Ours()).Mean(longest)
		t.note("%s %.0f", longest.Name, got)
		t.atMost(longest, got, 500)
	})
}
