package storm

import "time"

// Base is what the scenarios have in common.
func Base() Scenario {
	return Scenario{Latency: 10 * time.Millisecond, Attempts: 3, Healthy: 11500 * time.Millisecond, Tokens: 500, Window: 10 * time.Second}
}

// Scenarios returns the standard set.
func Scenarios() []Scenario {
	const s = time.Second
	stream := func(name, description string, rate float64, duration time.Duration, fault Fault) Scenario {
		scenario := Base()
		scenario.Name, scenario.Description = name, description
		scenario.Rate, scenario.Duration, scenario.Fault = rate, duration, fault
		return scenario
	}
	batch := stream("batch", "500 workers share 5,000 calls against a limit of 100/s, with 25 attempts", 0, 0, Limit(100))
	batch.Healthy, batch.Workers, batch.Calls, batch.Attempts, batch.MaxWait = 0, 500, 5000, 25, 30*s
	return []Scenario{
		stream("blip", "all throttled for 300 ms in every 10 s; 1,000 calls/s for 30 s", 1000, 30*s, Throttles(1, 300*time.Millisecond, 10*s)),
		stream("brownout", "30% 503s for 5 s in every 20; 1,000 calls/s for 40 s", 1000, 40*s, Errors(0.3, 5*s, 20*s)),
		stream("outage", "60 s of 503s; 500 calls/s", 500, 60*s, Errors(1, time.Hour, time.Hour)),
		stream("overload", "600 calls/s against a limit of 400/s, for 60 s", 600, 60*s, Limit(400)),
		stream("stall", "400 calls/s into a queue served at 500/s that stalls for 3 s; 1 s timeouts; 120 s", 400, 120*s, Stall(500, 3*s, s)),
		batch,
	}
}
