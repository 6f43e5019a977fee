package storm

import (
	"flag"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

var full = flag.Bool("full", false, "run the scenarios at full length, as means of five seeds; -v shows the figures")

// pick chooses by the -full flag.
func pick[T any](short, long T) T {
	if *full {
		return long
	}
	return short
}

func seeds() int { return pick(1, 5) }

// find returns the scenario of that name.
func find(scenarios []Scenario, name string) Scenario {
	return scenarios[slices.IndexFunc(scenarios, func(s Scenario) bool { return s.Name == name })]
}

// shortened cuts s down unless the -full flag is set.
func (s Scenario) shortened(healthy, duration time.Duration) Scenario {
	if !*full {
		s.Healthy, s.Duration = min(s.Healthy, healthy), min(s.Duration, duration)
	}
	return s
}

// A trial compares contenders in one scenario, and runs each only once.
type trial struct {
	*testing.T
	scenario Scenario
	seeds    int
	results  map[string]Results
	notes    []string
}

// try runs check as a parallel subtest, and logs what it measured on one line.
func try(t *testing.T, name string, s Scenario, check func(*trial)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		tr := &trial{T: t, scenario: s, seeds: seeds(), results: map[string]Results{}}
		check(tr)
		t.Logf("%s: %s", name, strings.Join(tr.notes, "; "))
	})
}

func (t *trial) run(c Contender) Results {
	if t.results[c.Name] == nil {
		t.results[c.Name] = Repeat(t.T, t.scenario, c, t.seeds)
	}
	return t.results[c.Name]
}

func (t *trial) note(format string, args ...any) {
	t.notes = append(t.notes, fmt.Sprintf(format, args...))
}

// compare returns the means of f for retryquota and for a rival.
func (t *trial) compare(f Figure, rival Contender) (ours, theirs float64) {
	ours, theirs = t.run(Ours()).Mean(f), t.run(rival).Mean(f)
	t.note("%s %.6g (%s %.6g)", f.Name, ours, rival.Name, theirs)
	return ours, theirs
}

// atMost fails the test if got, a value of f, is above limit, or if either is NaN.
func (t *trial) atMost(f Figure, got, limit float64) {
	t.Helper()
	if met := got <= limit; !met {
		t.Errorf("%s: %s is %.6g, want at most %.6g", t.Name(), f.Name, got, limit)
	}
}

// within requires retryquota's f to be at most factor times the rival's.
func (t *trial) within(f Figure, factor float64, rival Contender) {
	t.Helper()
	ours, theirs := t.compare(f, rival)
	t.atMost(f, ours, factor*theirs)
}

// noise is two standard errors of a mean count of independent events.
func noise(count float64) float64 { return 2 * math.Sqrt(count/float64(seeds())) }

// In a long outage, each rule's load can be worked out by hand.
func TestContendersFollowTheirRules(t *testing.T) {
	s := stream(100, 100*sec, down()).withHealthy(0)
	want := map[string][2]float64{
		"No quota": {3, 3}, "AWS SDK": {1.003, 1.004}, "failsafe-go": {1.2, 3}, "gRPC (model)": {1, 1.001},
		"Finagle (model)": {1.29, 1.32}, "MaxHold 0": {1.004, 1.005}, "retryquota": {1, 1.005},
	}
	for _, c := range append(Contenders(), NoHolding()) {
		if load := Load.of(Run(t, s, c, 1)); load < want[c.Name][0] || load > want[c.Name][1] {
			t.Errorf("%s: load %.4f, want %v", c.Name, load, want[c.Name])
		}
	}
}

// Without backoff, each figure can be worked out by hand.
func TestFigures(t *testing.T) {
	pool := fanOut(10, healthy)
	pool.Handlers = 4
	crowded := looping(1, 10*sec, healthy).withHealthy(0).withLatency(10 * sec)
	crowded.Handlers, crowded.OtherRate = 1, 100
	for _, tt := range []struct {
		name        string
		scenario    Scenario
		figure      Figure
		want, slack float64
	}{
		{"each attempt is a request", fanOut(10, down()), Requests, 30, 0},
		{"a fan-out waits together", fanOut(10, down()), MostCallers, 10, 0},
		{"a failure takes three attempts", fanOut(10, down()), FailureLatency(50), 30, 0},
		{"no attempt was left", fanOut(10, down()), Refused, 0, 0},
		{"a deadline ends an attempt", fanOut(10, down()).withDeadline(15 * ms), FailureLatency(99), 15, 0},
		{"a deadline leaves an attempt", fanOut(10, down()).withDeadline(15 * ms), Refused, 10, 0},
		{"half need no retry", fanOut(1000, FailFirstAttempts(ErrUnavailable, 0.3)), SuccessLatency(50), 10, 0},
		{"the rest need one", fanOut(1000, FailFirstAttempts(ErrUnavailable, 0.3)), SuccessLatency(99), 20, 0},
		{"attempts fail independently", fanOut(4000, Fail(ErrUnavailable, 0.5)), Lost, 500, 60},
		{"bad calls fail every time", fanOut(4000, FailCalls(ErrUnavailable, 0.5)), Lost, 2000, 100},
		{"workers share the list", batch(2, 200, healthy), AllDone, 1, 0.001},
		{"workers loop", looping(2, 3*sec, healthy).withHealthy(sec), BusiestSecond, 200, 0},
		{"the healthy time is not counted", stream(1000, sec, healthy).withHealthy(sec), Calls, 1000, 100},
		{"spells recur", looping(1, 3*sec, down().Spells(300*ms, sec)).withAttempts(1), Lost, 90, 0},
		{"a fault ends", looping(1, 3*sec, down().For(sec)).withAttempts(1), LastFailure, 1, 0.011},
		{"calls need a handler", pool, Lost, 6, 0},
		{"other requests need a handler", crowded, OthersTurnedAway, 1000, 100},
	} {
		tt.scenario.Retry = append(tt.scenario.Retry, func(o *retry.StandardOptions) { o.BaseDelay = 0 })
		got := tt.figure.of(Run(t, tt.scenario, NoQuota(), 1))
		if near := math.Abs(got-tt.want) <= tt.slack; !near {
			t.Errorf("%s: %s is %v, want %v ± %v", tt.name, tt.figure.Name, got, tt.want, tt.slack)
		}
	}
}
