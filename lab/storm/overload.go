package storm

import (
	"fmt"
	"math"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// capacity is the requests a second that each of the machines can serve.
const capacity = 100

// A machine is a kind of server that slows down.
type machine struct {
	name     string
	latency  time.Duration
	retryers int
	fault    func(stall time.Duration) Fault
}

var machines = []machine{
	{"queue", 10 * ms, 1, func(stall time.Duration) Fault { return workerPool(1, false, stall) }},
	{"skipping", 10 * ms, 1, func(stall time.Duration) Fault { return workerPool(1, true, stall) }},
	{"pool", 200 * ms, 1, func(stall time.Duration) Fault { return workerPool(20, false, stall) }},
	{"sharing", 40 * ms, 1, func(stall time.Duration) Fault { return sharing(4, false, stall) }},
	{"thrashing", 80 * ms, 1, func(stall time.Duration) Fault { return sharing(8, true, stall) }},
	{"five-clients", 10 * ms, 5, func(stall time.Duration) Fault { return workerPool(1, false, stall) }},
}

func (s Scenario) withOption(change func(*retry.StandardOptions)) Scenario {
	s.Retry = append([]func(*retry.StandardOptions){change}, s.Retry...)
	return s
}

func (s Scenario) withTimeout(d time.Duration) Scenario {
	return s.withOption(func(o *retry.StandardOptions) { o.AttemptTimeout = d })
}

// warmUp is the healthy time before an overload. failsafe-go's limiter starts at 20 in flight, and
// would be judged by that number if it had no time to learn.
const warmUp = 2 * time.Minute

// service is a minute of calls with an AttemptTimeout of 1 s, and a deadline of 3 s.
func service(rate float64, fault Fault) Scenario {
	return stream(rate, 60*sec, fault).withHealthy(warmUp).withTimeout(sec).withDeadline(3 * sec)
}

// Overloads returns traffic that is too much for a server that slows down. Scenarios with the
// same description differ only in the kind of server.
func Overloads() (scenarios []Scenario) {
	onEach := func(name, description string, scenario func(machine) Scenario) {
		for _, m := range machines {
			s := scenario(m).withLatency(m.latency).named(name+"-"+m.name, description, LostShare)
			s.Retryers = m.retryers
			scenarios = append(scenarios, s)
		}
	}
	onEach("stalled", "a 3 s stall at 95% load", func(m machine) Scenario { return service(0.95*capacity, m.fault(3*sec)) })
	onEach("load-120", "120% load", func(m machine) Scenario { return service(1.2*capacity, m.fault(0)) })
	onEach("deadline-120", "120% load, with only a deadline of 1 s", func(m machine) Scenario {
		return stream(1.2*capacity, 60*sec, m.fault(0)).withHealthy(warmUp).withDeadline(sec)
	})
	onEach("load-200", "200% load", func(m machine) Scenario { return service(2*capacity, m.fault(0)) })
	for _, times := range []int{5, 50} {
		workers := times * capacity // the server can answer capacity of them within the timeout
		onEach(fmt.Sprint("batch-", times), fmt.Sprintf("a batch with %d times too many workers", times), func(m machine) Scenario {
			s := batch(workers, 12*workers, m.fault(0)).withTimeout(sec)
			s.Ideal = time.Duration(s.Calls) * sec / capacity
			return s
		})
	}
	withCache := func(m machine) Scenario { return service(1.2*capacity/0.8, m.fault(0).cached(0.2)) }
	onEach("cache", "120% load, and a fifth of the answers come from a cache", withCache)
	onEach("cache-limited", "the same with MaxInFlight 30", func(m machine) Scenario {
		return withCache(m).withOption(func(o *retry.StandardOptions) { o.MaxInFlight = 30 / m.retryers })
	})
	return scenarios
}

// FalseOverloads returns traffic that meets timeouts, although the server has room for it.
func FalseOverloads() []Scenario {
	someHang := Fail(ErrUnavailable, 0.3).hanging()
	noNews := func() server { // news comes every 15 s on average
		return func(r request) (time.Duration, error) {
			return time.Duration(-math.Log1p(-r.call.draw(forLatency, r.attempt)) * float64(15*sec)), nil
		}
	}
	return []Scenario{
		service(100, someHang).withLatency(50*ms).named("hangs", "30% of attempts hang", LostShare),
		stream(5, 20*time.Minute, someHang).withHealthy(30*warmUp).withLatency(40*sec).withTimeout(90*sec).withDeadline(270*sec).
			named("long-hangs", "the same with calls of 20 to 60 s", LostShare),
		service(100, FailCalls(ErrUnavailable, 0.6).hanging()).withLatency(50*ms).named("hung-calls", "60% of calls always hang", LostShare),
		service(100, down().For(5*sec).hanging()).withLatency(600*ms).named("black-hole", "a black hole of 5 s; calls of 600 ms", LostShare),
		service(100, down().Spells(3*sec, 15*sec).hanging()).withLatency(600*ms).named("black-holes", "the same for 3 s in every 15", LostShare),
		looping(20, 30*time.Minute, noNews).withDeadline(5*sec).named("long-polls", "20 long polls that end at their deadline of 5 s, for 30 min", Successes),
	}
}
