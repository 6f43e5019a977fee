package storm

import (
	"context"
	"math"
	"time"

	"github.com/aws/smithy-go"
	"golang.org/x/time/rate"
)

// A Fault makes a server that has it.
type Fault func() server

// A server decides on its answer when a request arrives, and says how long that takes.
type server func(request) (took time.Duration, err error)

type request struct {
	call    callID
	attempt int           // from 1
	now     time.Duration // negative before the fault
	latency time.Duration // of a healthy server

	patience time.Duration // how long the client will wait for the answer
}

// The answers of a failing server.
var (
	ErrUnavailable error = unavailable{}
	ErrThrottled   error = &smithy.GenericAPIError{Code: "ThrottlingException"}
)

type unavailable struct{}

func (unavailable) Error() string       { return "503" }
func (unavailable) HTTPStatusCode() int { return 503 }

// Fail answers err to a share of the requests, at random.
func Fail(err error, share float64) Fault {
	return failIf(err, func(r request) bool { return r.call.draw(forFault, r.attempt) < share })
}

// FailCalls answers err to every attempt of a share of the calls.
func FailCalls(err error, share float64) Fault {
	return failIf(err, func(r request) bool { return r.call.among(share) })
}

// FailFirstAttempts answers err to a share of the first attempts. Every retry works.
func FailFirstAttempts(err error, share float64) Fault {
	return failIf(err, func(r request) bool { return r.attempt == 1 && r.call.among(share) })
}

// among reports whether the call is in the share that FailCalls and FailFirstAttempts hit.
func (id callID) among(share float64) bool { return id.draw(forFault, 0) < share }

func failIf(err error, hit func(request) bool) Fault {
	return func() server {
		return func(r request) (time.Duration, error) {
			if r.now >= 0 && hit(r) {
				return r.latency, err
			}
			return r.latency, nil
		}
	}
}

func healthy() server {
	return func(r request) (time.Duration, error) { return r.latency, nil }
}

// For ends the fault after length.
func (f Fault) For(length time.Duration) Fault { return f.Then(length, healthy) }

// Then replaces the fault with next after length.
func (f Fault) Then(length time.Duration, next Fault) Fault {
	return func() server {
		first, second := f(), next()
		return func(r request) (time.Duration, error) {
			if r.now < length {
				return first(r)
			}
			return second(r)
		}
	}
}

// Spells confines the fault to the first length of every period.
func (f Fault) Spells(length, period time.Duration) Fault {
	return func() server {
		faulty := f()
		return func(r request) (time.Duration, error) {
			if r.now%period < length {
				return faulty(r)
			}
			return r.latency, nil
		}
	}
}

// quickFailures makes each failure take 2 ms, whatever the latency.
func (f Fault) quickFailures() Fault {
	return func() server {
		faulty := f()
		return func(r request) (time.Duration, error) {
			took, err := faulty(r)
			if err != nil {
				took = 2 * ms
			}
			return took, err
		}
	}
}

// slowSuccesses makes each success take between least and most.
func (f Fault) slowSuccesses(least, most time.Duration) Fault {
	return func() server {
		faulty := f()
		return func(r request) (time.Duration, error) {
			took, err := faulty(r)
			if err == nil {
				took = least + time.Duration(r.call.draw(forLatency, r.attempt)*float64(most-least))
			}
			return took, err
		}
	}
}

// Limit answers err to what exceeds perSecond, with bursts of a tenth of a second.
func Limit(err error, perSecond float64) Fault {
	return tokenBucket(err, perSecond, int(min(max(perSecond/10, 1), math.MaxInt32)))
}

func tokenBucket(err error, perSecond float64, burst int) Fault {
	return func() server {
		limiter := rate.NewLimiter(rate.Limit(perSecond), burst)
		return failIf(err, func(r request) bool { return !limiter.AllowN(time.Unix(0, 0).Add(r.now), 1) })()
	}
}

// Stall is a queue, served at perSecond, that stops once for length. A client gives up on
// a request after timeout, but the server still does its work.
func Stall(perSecond float64, length, timeout time.Duration) Fault {
	return func() server {
		free := time.Duration(math.MinInt64) // when the last request in the queue will be done
		return func(r request) (time.Duration, error) {
			free = max(free, r.now)
			if free >= 0 {
				free = max(free, length)
			}
			free += time.Duration(float64(time.Second) / perSecond)
			if free-r.now > timeout {
				return r.latency + timeout, context.DeadlineExceeded
			}
			return r.latency + free - r.now, nil
		}
	}
}
