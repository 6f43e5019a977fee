package storm

import (
	"slices"
	"time"
)

// FixedWindow throttles all but the first n requests of each window.
func FixedWindow(n int, window time.Duration) Fault {
	return func() server {
		var start time.Duration
		used := 0
		return failIf(ErrThrottled, func(r request) bool {
			if r.now-start >= window {
				start, used = r.now.Truncate(window), 0
			}
			used++
			return used > n
		})()
	}
}

// ConcurrencyLimit throttles a request while n others are being served.
func ConcurrencyLimit(n int) Fault {
	return func() server {
		var ends []time.Duration // of the requests being served, earliest first
		return failIf(ErrThrottled, func(r request) bool {
			ended, _ := slices.BinarySearch(ends, r.now+1)
			ends = ends[ended:]
			if len(ends) >= n {
				return true
			}
			ends = append(ends, r.now+r.latency)
			return false
		})()
	}
}

// Limits returns batch jobs against servers that throttle.
func Limits() []Scenario {
	job := func(name, description string, workers, calls int, ideal time.Duration, fault Fault) Scenario {
		s := batch(workers, calls, fault).named(name, description, Lost, AllDone, Load)
		s.Ideal = ideal
		return s
	}
	limit := func(perSecond float64) Fault { return Limit(ErrThrottled, perSecond) }
	shared := job("shared-limit", "100/s, shared by 5 retryers", 100, 5000, 50*sec, limit(100))
	shared.Retryers = 5
	return []Scenario{
		job("small-bursts", "100/s, bursts of 10", 500, 5000, 50*sec, limit(100)),
		job("large-bursts", "100/s, bursts of 100; 30 ms", 32, 5000, 49*sec, tokenBucket(ErrThrottled, 100, 100)).withLatency(30 * ms),
		job("high-limit", "2,000/s, bursts of 200", 200, 50000, 25*sec, limit(2000)),
		job("low-limit", "5/s, bursts of 5; 100 ms", 10, 500, 99*sec, tokenBucket(ErrThrottled, 5, 5)).withLatency(100 * ms),
		job("fixed-seconds", "40 in each fixed second", 500, 5000, 125*sec, FixedWindow(40, sec)),
		job("fixed-windows", "600 in each fixed 10 s; 50 ms", 50, 5000, 80*sec, FixedWindow(600, 10*sec)).withLatency(50 * ms),
		job("concurrency", "20 at a time; 200 ms", 200, 5000, 50*sec, ConcurrencyLimit(20)).withLatency(200 * ms),
		job("rising-limit", "50/s, and 500/s after 20 s", 100, 10000, 38*sec, limit(50).Then(20*sec, limit(500))),
		job("falling-limit", "500/s, and 50/s after 20 s", 100, 12000, 58*sec, limit(500).Then(20*sec, limit(50))),
		shared,
		job("random-throttles", "no limit; 5% throttled at random; 50 ms", 50, 20000, 21*sec, Fail(ErrThrottled, 0.05)).withLatency(50 * ms),
	}
}

// tenantShare is the share of the calls that the scenario "tenant" always throttles.
const tenantShare = 0.05

// FalseLimits returns steady traffic that meets throttles, although the server has room for it.
func FalseLimits() []Scenario {
	otherTenant := func(c call) bool { return !c.id.among(tenantShare) }
	afterBlip := func(c call) bool { return c.began >= 3300*ms }
	return []Scenario{
		stream(500, 10*sec, Fail(ErrThrottled, 1).For(300*ms)).
			named("throttle-blip", "throttles for 300 ms; 500 calls/s", Lost, latency("calls from 3 s after the blip", 99, afterBlip)),
		stream(200, 60*sec, FailCalls(ErrThrottled, tenantShare)).
			named("tenant", "5% of calls are always throttled; 200 calls/s for 60 s", Lost, latency("the other calls", 99, otherTenant), AllDone),
	}
}
