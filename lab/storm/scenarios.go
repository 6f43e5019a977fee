package storm

import (
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

const (
	ms  = time.Millisecond
	sec = time.Second
)

// Base is what the scenarios have in common.
func Base() Scenario {
	return Scenario{Latency: 10 * ms, Attempts: 3, Healthy: 11500 * ms}
}

// stream is rate calls a second, for duration.
func stream(rate float64, duration time.Duration, fault Fault) Scenario {
	s := Base()
	s.Rate, s.Duration, s.Fault = rate, duration, fault
	return s
}

// looping is workers that call in a loop, for duration.
func looping(workers int, duration time.Duration, fault Fault) Scenario {
	s := Base()
	s.Workers, s.Duration, s.Fault = workers, duration, fault
	return s
}

// batch is workers that share a list of calls, from a cold start.
func batch(workers, calls int, fault Fault) Scenario {
	s := Base()
	s.Workers, s.Calls, s.Healthy, s.Fault = workers, calls, 0, fault
	return s
}

func fanOut(calls int, fault Fault) Scenario { return batch(calls, calls, fault) }

func (s Scenario) named(name, description string, figures ...Figure) Scenario {
	s.Name, s.Description, s.Figures = name, description, figures
	return s
}

func (s Scenario) withHealthy(d time.Duration) Scenario  { s.Healthy = d; return s }
func (s Scenario) withLatency(d time.Duration) Scenario  { s.Latency = d; return s }
func (s Scenario) withDeadline(d time.Duration) Scenario { s.Deadline = d; return s }
func (s Scenario) withProcesses(n int) Scenario          { s.Retryers = n; return s }
func (s Scenario) withAttempts(n int) Scenario           { s.Attempts = n; return s }

func (s Scenario) withMaxWait(d time.Duration) Scenario {
	s.Quota = append([]func(*ratelimit.ElasticOptions){func(o *ratelimit.ElasticOptions) { o.MaxWait = d }}, s.Quota...)
	return s
}

func (s Scenario) withMaxHold(d time.Duration) Scenario {
	return s.withOption(func(o *retry.StandardOptions) { o.MaxHold = d })
}

// down answers 503 to everything.
func down() Fault { return Fail(ErrUnavailable, 1) }

// Scenarios returns the standard set, for the default options.
func Scenarios() []Scenario {
	restart := stream(500, 8*sec, down().For(1500*ms))
	return []Scenario{
		restart.named("restart", "503s for 1.5 s; 500 calls/s", Lost, SuccessLatency(99)),
		restart.withHealthy(0).named("cold-restart", "the same from a cold start", Lost),
		stream(200, 8*sec, down().For(1500*ms).quickFailures()).withLatency(500*ms).
			named("graceful-restart", "503s for 1.5 s, while calls under way still finish; 200 calls/s; 500 ms", Lost),
		stream(20, 50*sec, down().Spells(1500*ms, 10*sec)).
			named("quiet-restarts", "503s for 1.5 s, five times; 20 calls/s", Lost),
		fanOut(1, down().For(1500*ms)).named("one-call", "503s for 1.5 s; a single call", Lost),
		restart.withProcesses(200).named("fleet-restart", "503s for 1.5 s; 200 processes share 500 calls/s", Lost),
		stream(500, 8*sec, down().Then(sec, Limit(ErrUnavailable, 750))).
			named("tight-restart", "503s for 1 s, and then for all above 750/s; 500 calls/s", Lost),
		stream(1000, 30*sec, down().Spells(300*ms, 10*sec)).
			named("blips", "503s for 300 ms, three times; 1,000 calls/s", Lost),
		stream(1000, 30*sec, Fail(ErrThrottled, 1).Spells(300*ms, 10*sec)).
			named("throttle-blips", "the same as throttles", Lost),
		looping(8, 5*sec, down().For(sec)).withLatency(20*ms).
			named("workers-restart", "503s for 1 s; 8 looping workers; 20 ms", Lost),
		stream(1000, 40*sec, Fail(ErrUnavailable, 0.3).Spells(5*sec, 20*sec)).
			named("brownouts", "30% 503s for 5 s, twice; 1,000 calls/s", Lost),
		stream(500, 60*sec, down()).
			named("outage", "60 s of 503s; 500 calls/s", BusiestSecond, Requests, FailureLatency(50), FailureLatency(99), MostCallers),
		looping(256, 10*sec, down()).
			named("workers-outage", "10 s of 503s; 256 looping workers", Requests),
		looping(64, 30*sec, Fail(ErrThrottled, 1)).
			named("workers-throttled", "30 s of throttles; 64 looping workers", Requests),
		stream(600, 60*sec, Limit(ErrThrottled, 400)).
			named("overload", "600 calls/s against a limit of 400/s, for 60 s", Load),
		stream(400, 120*sec, Stall(500, 3*sec, sec)).
			named("stall", "400 calls/s for 120 s into a queue served at 500/s that stalls for 3 s; 1 s timeouts", LastFailure),
	}
}

// Costs returns the scenarios in which holding has a price, or is of little help.
func Costs() []Scenario {
	pool := stream(500, 20*sec, down())
	pool.Handlers, pool.OtherRate = 100, 500
	return []Scenario{
		pool.named("pool", "20 s of 503s; 500 calls/s share 100 handlers with 500 other requests/s", OthersTurnedAway),
		pool.withDeadline(300*ms).named("pool-deadline", "the same with 300 ms deadlines", OthersTurnedAway),
		fanOut(100, Fail(ErrUnavailable, 0.3).slowSuccesses(5*sec, 30*sec)).
			named("slow-successes", "a fan-out of 100; 30% 503s, which come at once, while successes take 5 to 30 s", Lost),
		fanOut(100, Fail(ErrUnavailable, 0.2).quickFailures().slowSuccesses(1200*ms, 1600*ms)).withDeadline(2*sec).
			named("near-deadline", "the same with 20% 503s, successes that take 1.2 to 1.6 s, and 2 s deadlines", Lost),
		looping(16, 20*sec, FailCalls(ErrUnavailable, 0.6)).
			named("bad-calls", "60% of calls always get 503s; 16 looping workers for 20 s", Successes),
		fanOut(1, down()).named("one-call-outage", "503s for good; a single call", FailureLatency(50)),
		batch(1, 20_000, FailCalls(ErrUnavailable, 0.02)).
			named("dead-keys", "2% of calls always get 503s; one worker makes 20,000", AllDone),
		stream(2, 400*sec, down().Spells(1500*ms, 20*sec)).
			named("few-calls", "503s for 1.5 s, 20 times; 2 calls/s", Lost),
	}
}
