package storm

import (
	"fmt"
	"testing"
	"time"
)

// goals are what retryquota must achieve beside the AWS SDK and no quota.
var goals = map[string]func(ours, aws Result, none func() Result) bool{
	"blip":     func(ours, aws Result, _ func() Result) bool { return 50*ours.Failed <= aws.Failed && ours.Refused == 0 },
	"brownout": func(ours, aws Result, _ func() Result) bool { return 5*ours.Failed <= aws.Failed && ours.Refused == 0 },
	"outage": func(ours, aws Result, _ func() Result) bool {
		return ours.Load() <= 1.02 && float64(ours.Peak()) <= 1.75*float64(aws.Peak())
	},
	"overload": func(ours, aws Result, _ func() Result) bool { return ours.Load() <= 1.05*aws.Load() },
	"stall": func(ours, aws Result, _ func() Result) bool {
		return ours.Failed > 0 && float64(ours.LastFailure) <= 1.3*float64(aws.LastFailure)
	},
	"batch": func(ours, _ Result, none func() Result) bool {
		free := none()
		return ours.Failed == 0 && ours.Load() < 0.9*free.Load() && float64(ours.End) < 1.15*float64(free.End)
	},
}

func summary(r Result) string {
	return fmt.Sprintf("%d failed, %d refused, load %.3f, peak %d, last failure %v, end %v", r.Failed, r.Refused, r.Load(), r.Peak(), r.LastFailure, r.End)
}

func meet(t *testing.T, s Scenario, seed uint64) {
	t.Parallel()
	ours, aws := Run(t, s, Ours(), seed), Run(t, s, AWS(), seed)
	t.Logf("\nours: %s\nAWS:  %s", summary(ours), summary(aws))
	if !goals[s.Name](ours, aws, func() Result { return Run(t, s, NoQuota(), seed) }) {
		t.Error("the goal is missed")
	}
}

func TestGoals(t *testing.T) {
	for _, s := range Scenarios() {
		if s.Name == "stall" {
			s.Duration = 30 * time.Second
		}
		t.Run(s.Name, func(t *testing.T) { meet(t, s, 1) })
	}
}

func TestLikeShapes(t *testing.T) {
	const second = time.Second
	for _, tt := range []struct {
		name              string
		rate              float64
		latency, duration time.Duration
		fault             Fault
	}{
		{"blip", 2500, 80 * time.Millisecond, 8 * second, Throttles(1, 200*time.Millisecond, 5*second)},
		{"brownout", 2000, time.Millisecond, 12 * second, Errors(0.25, 4*second, 20*second)},
		{"outage", 120, 200 * time.Millisecond, 60 * second, Errors(1, time.Hour, time.Hour)},
		{"overload", 150, 50 * time.Millisecond, 60 * second, Limit(100)},
		{"stall", 800, 2 * time.Millisecond, 30 * second, Stall(1000, 4*second, second)},
	} {
		s := Base()
		s.Name, s.Rate, s.Latency, s.Duration, s.Fault = tt.name, tt.rate, tt.latency, tt.duration, tt.fault
		t.Run(s.Name, func(t *testing.T) { meet(t, s, 2) })
	}
}

// In a long outage, each rule's load can be worked out by hand.
func TestContendersFollowTheirRules(t *testing.T) {
	s := Base()
	s.Rate, s.Healthy, s.Duration, s.Fault = 100, 0, 100*time.Second, Errors(1, time.Hour, time.Hour)
	want := map[string][2]float64{
		"No quota": {3, 3}, "AWS SDK": {1.003, 1.004}, "failsafe-go": {1.2, 3}, "gRPC (model)": {1, 1.001},
		"Finagle (model)": {1.29, 1.32}, "retryquota": {1.004, 1.005},
	}
	for _, c := range Contenders() {
		if load := Run(t, s, c, 1).Load(); load < want[c.Name][0] || load > want[c.Name][1] {
			t.Errorf("%s: load %.4f, want %v", c.Name, load, want[c.Name])
		}
	}
}
