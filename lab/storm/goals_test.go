package storm

import (
	"testing"
	"time"
)

// losesFewer is the goal of losing a factor fewer calls than with no quota. So few are lost
// that one seed says little, so even the short version takes five.
func losesFewer(factor float64) func(*trial) {
	return func(t *trial) {
		t.seeds = 5
		t.within(Lost, 1/factor, NoQuota())
	}
}

func losesNoMoreThanNoQuota(t *trial) { t.within(Lost, 1, NoQuota()) }

func losesAsNoQuota(t *trial) {
	ours, theirs := t.compare(Lost, NoQuota())
	t.atMost(Lost, ours, theirs+noise(theirs))
}

func loadsAsSDK(t *trial) {
	t.within(BusiestSecond, 1.02, AWS())
	t.within(Requests, 1.001, AWS())
}

func sendsNoMoreThanNoQuota(t *trial) { t.within(Requests, 1, NoQuota()) }

// loadsAsWithoutHolding compares to two decimals.
func loadsAsWithoutHolding(t *trial) {
	ours, theirs := t.compare(Load, NoHolding())
	t.atMost(Load, ours, theirs+0.005)
}

func recoversAsSoonAsSDK(t *trial) { t.within(LastFailure, 1, AWS()) }

func TestGoals(t *testing.T) {
	const whole = time.Hour
	goals := map[string]struct {
		check             func(*trial)
		healthy, duration time.Duration // of the short version
	}{
		"restart":           {losesFewer(100), whole, whole},
		"cold-restart":      {losesFewer(100), whole, whole},
		"graceful-restart":  {losesFewer(30), whole, whole},
		"quiet-restarts":    {losesFewer(10), whole, whole},
		"one-call":          {losesNone, whole, whole},
		"fleet-restart":     {losesNone, sec, 2 * sec},
		"tight-restart":     {losesFewer(15), whole, whole},
		"blips":             {losesFewer(100), whole, 21 * sec},
		"throttle-blips":    {losesNoMoreThanNoQuota, whole, 2 * sec},
		"workers-restart":   {losesFewer(10), whole, whole},
		"brownouts":         {losesAsNoQuota, whole, 7 * sec},
		"outage":            {loadsAsSDK, whole, 30 * sec},
		"workers-outage":    {sendsNoMoreThanNoQuota, 200 * ms, 3 * sec},
		"workers-throttled": {sendsNoMoreThanNoQuota, sec, whole},
		"overload":          {loadsAsWithoutHolding, whole, 20 * sec},
		"stall":             {recoversAsSoonAsSDK, whole, 20 * sec},
	}
	for _, s := range Scenarios() {
		goal := goals[s.Name]
		try(t, s.Name, s.shortened(goal.healthy, goal.duration), goal.check)
	}
}

// The goals hold at other rates, latencies and lengths too.
func TestLikeShapes(t *testing.T) {
	for _, tt := range []struct {
		name     string
		scenario Scenario
		check    func(*trial)
	}{
		{"restart-slow", stream(200, 6*sec, down().For(1200*ms)).withLatency(80 * ms), losesFewer(100)},
		{"restart-busy", stream(3000, 3*sec, down().For(800*ms)).withLatency(ms).shortened(sec, 2*sec), losesFewer(100)},
		{"restart-graceful", stream(1000, 3*sec, down().For(sec).quickFailures()).withLatency(200*ms).shortened(4*sec, 2*sec), losesFewer(100)},
		{"restart-long", stream(20, 25*sec, down().For(15*sec)).withMaxHold(20 * sec), losesFewer(20)},
		{"restart-deadlines", stream(200, 4*sec, down().For(sec)).withDeadline(3 * sec), losesFewer(50)},
		{"restart-throttling", stream(300, 8*sec, down().Then(sec, Limit(ErrThrottled, 450))), losesFewer(20)},
		{"workers-restart", looping(50, 4*sec, down().For(1400*ms)).withLatency(60*ms).shortened(3*sec, 4*sec), losesFewer(10)},
		{"throttle-blip", stream(2500, 8*sec, Fail(ErrThrottled, 1).Spells(200*ms, 5*sec)).withLatency(80*ms).shortened(2*sec, 2*sec), losesNoMoreThanNoQuota},
		{"brownout", stream(700, 6*sec, Fail(ErrUnavailable, 0.25).For(4*sec)).withLatency(ms), losesAsNoQuota},
		{"outage", stream(120, 60*sec, down()).withLatency(200 * ms), loadsAsSDK},
		{"workers-outage-brief", looping(32, 500*ms, down()).withHealthy(sec), sendsNoMoreThanNoQuota},
		{"workers-outage-cold", looping(32, 10*sec, down()).withHealthy(0), sendsNoMoreThanNoQuota},
		{"workers-outage-long", looping(32, 300*sec, down()).shortened(sec, 15*sec), sendsNoMoreThanNoQuota},
		{"workers-throttled-long", looping(16, 600*sec, Fail(ErrThrottled, 1)).shortened(sec, 100*sec), sendsNoMoreThanNoQuota},
		{"overload", stream(150, 60*sec, Limit(ErrThrottled, 100)).withLatency(50 * ms), loadsAsWithoutHolding},
		{"stall", stream(800, 30*sec, Stall(1000, 4*sec, sec)).withLatency(2*ms).shortened(4*sec, 18*sec), recoversAsSoonAsSDK},
	} {
		try(t, tt.name, tt.scenario, tt.check)
	}
}

func TestOutageDelaysNoCallBeyondMaxHold(t *testing.T) {
	delay := Figure{Name: "the longest delay beyond no quota, ms"}
	for name, s := range map[string]Scenario{
		"503s":      stream(500, 20*sec, down()).shortened(4*sec, 6*sec),
		"throttles": stream(200, 20*sec, Fail(ErrThrottled, 1)).shortened(4*sec, 6*sec),
		"quiet":     stream(20, 20*sec, down()),
		"attempts":  stream(100, 10*sec, down()).withAttempts(6),
		"deadlines": stream(200, 10*sec, down()).withDeadline(500 * ms),
	} {
		try(t, name, s, func(t *trial) {
			var longest time.Duration
			for seed, plain := range t.run(NoQuota()) {
				took := map[callID]time.Duration{}
				for _, c := range plain.calls {
					took[c.id] = c.took
				}
				for _, c := range t.run(Ours())[seed].calls {
					longest = max(longest, c.took-took[c.id])
				}
			}
			t.note("%s %.0f", delay.Name, milliseconds(longest))
			t.atMost(delay, milliseconds(longest), milliseconds(s.options().MaxHold))
		})
	}
}

func TestOutageSoonFailsFast(t *testing.T) {
	late := latency("calls after 5 s", 95, func(c call) bool { return c.began >= 5*sec })
	outage := find(Scenarios(), "outage").shortened(time.Hour, 15*sec)
	for name, s := range map[string]Scenario{"plain": outage, "deadlines": outage.withDeadline(500 * ms)} {
		try(t, name, s, func(t *trial) {
			got := t.run(Ours()).Mean(late)
			t.note("%s %.0f", late.Name, got)
			t.atMost(late, got, 100)
		})
	}
}

func TestBatchWithMaxWait(t *testing.T) {
	slow := batch(100, 1000, Limit(ErrThrottled, 20)).withAttempts(25).withMaxWait(30 * sec)
	try(t, "low-limit", slow, losesNoMore)

	s := batch(500, 5000, Limit(ErrThrottled, 100)).withAttempts(25).withMaxWait(30 * sec)
	try(t, "batch", s, func(t *trial) {
		t.within(Lost, 0, NoQuota())
		t.within(Load, 0.9, NoQuota())
		t.within(AllDone, 1.15, NoQuota())
	})
}

// Holding has a price in these scenarios, and the price is bounded.
func TestCosts(t *testing.T) {
	// A failing call has its handler for up to MaxHold, and only until the quota is empty.
	turnsAwayFor := func(seconds float64) func(*trial) {
		return func(t *trial) {
			ours, _ := t.compare(OthersTurnedAway, NoHolding())
			t.atMost(OthersTurnedAway, ours, seconds*t.scenario.OtherRate)
		}
	}
	bounds := map[string]func(*trial){
		"pool":           turnsAwayFor(2),
		"pool-deadline":  turnsAwayFor(1),
		"slow-successes": func(t *trial) { t.within(Lost, 3, NoHolding()) },
		"near-deadline": func(t *trial) {
			ours, theirs := t.compare(Lost, NoHolding())
			t.atMost(Lost, ours, theirs+7) // of 100 calls
		},
		"bad-calls": func(t *trial) {
			ours, theirs := t.compare(Successes, NoHolding())
			t.atMost(Figure{Name: "the share of successes forgone"}, 1-ours/theirs, 0.15)
		},
		"one-call-outage": func(t *trial) {
			ours, _ := t.compare(FailureLatency(50), NoHolding())
			t.atMost(FailureLatency(50), ours, 2050)
		},
		"dead-keys": func(t *trial) { t.within(AllDone, 1.15, NoHolding()) },
		"few-calls": func(t *trial) { t.within(Lost, 1, NoHolding()) },
	}
	for _, s := range Costs() {
		switch s.Name {
		case "few-calls":
		case "bad-calls": // the workers wait out one hold at the start, which is too much of a short run
			s = s.shortened(2*sec, s.Duration)
		default:
			s = s.shortened(2*sec, 6*sec)
		}
		try(t, s.Name, s, bounds[s.Name])
	}
}
