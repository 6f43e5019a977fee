package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/retryquota/retryquota/lab/storm"
)

// These limits keep a run within minutes and a few gigabytes.
const (
	maxCalls    = 5e6
	maxWorkers  = 100_000
	maxAttempts = 100

	// The SDK's adaptive mode wakes every waiting worker for each call that it lets go.
	maxAdaptiveWakeUps = 10e6
)

// ownFlags describe the user's own scenario.
type ownFlags struct {
	given    []string // the names of the flags that were set
	scenario storm.Scenario
	cold     bool
	adaptive bool

	fault                   string
	length, period, timeout time.Duration
	share, limit            float64
}

func (o *ownFlags) declare(flags *flag.FlagSet) {
	o.scenario = storm.Base()
	s := &o.scenario
	flags.Float64Var(&s.Rate, "rate", 500, "calls a second, which arrive at random")
	flags.IntVar(&s.Workers, "workers", 0, "instead of a rate, this many workers call in a loop")
	flags.IntVar(&s.Calls, "calls", 0, "the workers start cold, and stop after this many calls in all")
	flags.DurationVar(&s.Duration, "duration", 30*time.Second, "how long calls go on after the fault begins")
	flags.DurationVar(&s.Latency, "latency", s.Latency, "the time of a request")
	flags.DurationVar(&s.Deadline, "deadline", 0, "the deadline of each call; 0 for none")
	flags.IntVar(&s.Attempts, "attempts", s.Attempts, "the most attempts for a call")
	flags.BoolVar(&o.cold, "cold", false, "no healthy traffic comes before the fault")
	flags.BoolVar(&o.adaptive, "adaptive", false, "compare the adaptive modes, in a batch job of -workers and -calls")

	flags.StringVar(&o.fault, "fault", "", "run your own scenario, with this `kind` of fault: "+faultNames())
	flags.DurationVar(&o.length, "for", 5*time.Second, "how long errors (503s), throttles, a restart or a stall last")
	flags.DurationVar(&o.period, "every", 0, "how often errors or throttles come; 0 for once")
	flags.Float64Var(&o.share, "share", 1, "the share of requests that errors or throttles hit")
	flags.Float64Var(&o.limit, "limit", 0, "the requests a second that a server can serve: with a limit, in a stall, or after a restart")
	flags.DurationVar(&o.timeout, "timeout", time.Second, "when a client gives up on a stalled request")
}

// A faultKind is a value of -fault.
type faultKind struct {
	flags []string // those that shape it
	make  func(*ownFlags) storm.Fault
}

var faultKinds = map[string]faultKind{
	"errors":    {[]string{"for", "every", "share"}, func(o *ownFlags) storm.Fault { return o.spells(storm.ErrUnavailable) }},
	"throttles": {[]string{"for", "every", "share"}, func(o *ownFlags) storm.Fault { return o.spells(storm.ErrThrottled) }},
	"restart":   {[]string{"for", "limit"}, (*ownFlags).restart},
	"limit":     {[]string{"limit"}, func(o *ownFlags) storm.Fault { return storm.Limit(storm.ErrThrottled, o.limit) }},
	"stall":     {[]string{"for", "limit", "timeout"}, func(o *ownFlags) storm.Fault { return storm.Stall(o.limit, o.length, o.timeout) }},
}

func faultNames() string { return strings.Join(slices.Sorted(maps.Keys(faultKinds)), ", ") }

func (o *ownFlags) spells(err error) storm.Fault {
	if o.period == 0 {
		return storm.Fail(err, o.share).For(o.length)
	}
	return storm.Fail(err, o.share).Spells(o.length, o.period)
}

func (o *ownFlags) restart() storm.Fault {
	down := storm.Fail(storm.ErrUnavailable, 1)
	if !o.has("limit") {
		return down.For(o.length)
	}
	return down.Then(o.length, storm.Limit(storm.ErrUnavailable, o.limit))
}

func (o *ownFlags) has(name string) bool { return slices.Contains(o.given, name) }

// table makes the scenario. Its healthy time fills a quota with the given window.
func (o *ownFlags) table(window time.Duration) (table, error) {
	kind, ok := faultKinds[o.fault]
	if !ok {
		return table{}, fmt.Errorf("-fault is %q, and must be one of: %s", o.fault, faultNames())
	}
	s := &o.scenario
	s.Healthy = max(s.Healthy, window+1500*time.Millisecond)
	if o.cold || o.has("calls") {
		s.Healthy = 0
	}
	if err := errors.Join(o.checkFault(kind), o.checkTraffic()); err != nil {
		return table{}, err
	}
	s.Name, s.Description, s.Fault = o.fault, o.describeTraffic(), kind.make(o)
	s.Figures = []storm.Figure{
		storm.Calls, storm.Lost, storm.Refused, storm.Load, storm.BusiestSecond,
		storm.SuccessLatency(50), storm.SuccessLatency(99), storm.FailureLatency(50), storm.FailureLatency(99),
		storm.MostCallers, storm.LastFailure, storm.AllDone,
	}
	contenders := []storm.Contender{storm.NoQuota(), storm.AWS(), storm.NoHolding(), storm.Ours()}
	if o.adaptive {
		contenders = storm.AdaptiveContenders()
	}
	return table{name: "your scenario", scenarios: []storm.Scenario{*s}, contenders: contenders}, nil
}

func (o *ownFlags) checkFault(kind faultKind) error {
	var problems complaints
	for _, name := range []string{"for", "every", "share", "limit", "timeout"} {
		problems.need(!o.has(name) || slices.Contains(kind.flags, name), "-%s does not apply to -fault %s", name, o.fault)
	}
	problems.need(o.share >= 0 && o.share <= 1, "-share must be from 0 to 1")
	problems.need(o.period == 0 || o.period >= o.length, "-every must be at least -for, which is %v", o.length)
	problems.need(o.timeout > 0, "-timeout must be above 0")
	if o.has("limit") || o.fault == "limit" || o.fault == "stall" {
		problems.need(o.limit >= 0.01 && o.limit <= 1e9, "-limit must be from 0.01 to 1e9 for -fault %s", o.fault)
	}
	return errors.Join(problems...)
}

func (o *ownFlags) checkTraffic() error {
	var problems complaints
	s := o.scenario
	problems.need(s.Attempts >= 1 && s.Attempts <= maxAttempts, "-attempts must be from 1 to %d", maxAttempts)
	problems.need(s.Latency > 0, "-latency must be above 0")
	problems.need(!o.has("rate") || !o.has("workers"), "-rate and -workers cannot go together")
	problems.need(!o.has("workers") || s.Workers >= 1 && s.Workers <= maxWorkers, "-workers must be from 1 to %d", maxWorkers)
	problems.need(!o.has("calls") || o.has("workers"), "-calls needs -workers")
	problems.need(!o.has("calls") || !o.has("duration"), "-calls and -duration cannot go together")
	problems.need(!o.adaptive || o.has("calls"), "-adaptive needs -workers and -calls")
	if len(problems) > 0 {
		return errors.Join(problems...)
	}

	if o.has("calls") {
		problems.need(!o.adaptive || float64(s.Workers)*float64(s.Calls) <= maxAdaptiveWakeUps, "with -adaptive, -workers times -calls must be at most 10 million")
		problems.need(s.Calls >= 1 && s.Calls <= maxCalls, "-calls must be from 1 to 5 million")
		busy := float64(s.Calls) / float64(s.Workers) * float64(s.Attempts) * s.Latency.Hours()
		problems.need(busy <= 365*24, "-calls, -attempts and -latency must keep a worker busy for at most a year")
		return errors.Join(problems...)
	}
	rate, source := s.Rate, "-rate"
	if o.has("workers") {
		fastest := s.Latency
		if s.Deadline > 0 {
			fastest = min(fastest, s.Deadline)
		}
		rate, source = float64(s.Workers)/fastest.Seconds(), "-workers, -latency"
	}
	problems.need(rate*s.Duration.Seconds() >= 10, "%s and -duration must give at least 10 calls", source)
	tooMany := rate*(s.Healthy+s.Duration).Seconds() > maxCalls
	problems.need(!tooMany, "%s and -duration must give at most 5 million calls, counting %v of healthy traffic", source, s.Healthy)
	return errors.Join(problems...)
}

func (o *ownFlags) describeTraffic() string {
	switch s := o.scenario; {
	case s.Calls > 0:
		return fmt.Sprintf("%d workers share %d calls", s.Workers, s.Calls)
	case s.Workers > 0:
		return fmt.Sprintf("%d looping workers for %v", s.Workers, s.Duration)
	default:
		return fmt.Sprintf("%v calls/s for %v", s.Rate, s.Duration)
	}
}
