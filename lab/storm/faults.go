package storm

import (
	"context"
	"time"

	"github.com/aws/smithy-go"
	"golang.org/x/time/rate"
)

// A Fault makes a server that has it.
type Fault func(*dice) server

// A server answers a request that arrives at now, which is negative before the fault.
// wait is added to the latency.
type server func(now time.Duration) (wait time.Duration, err error)

type unavailable struct{}

func (unavailable) Error() string       { return "503" }
func (unavailable) HTTPStatusCode() int { return 503 }

var errThrottled error = &smithy.GenericAPIError{Code: "ThrottlingException"}

// Throttles throttles a share of the requests, for length in every period.
func Throttles(share float64, length, period time.Duration) Fault {
	return spells(errThrottled, share, length, period)
}

// Errors answers 503 to a share of the requests, for length in every period.
func Errors(share float64, length, period time.Duration) Fault {
	return spells(unavailable{}, share, length, period)
}

func spells(err error, share float64, length, period time.Duration) Fault {
	return func(d *dice) server {
		return func(now time.Duration) (time.Duration, error) {
			if now >= 0 && now%period < length && d.roll() < share {
				return 0, err
			}
			return 0, nil
		}
	}
}

// Limit throttles what exceeds perSecond, with bursts of a tenth of a second.
func Limit(perSecond float64) Fault {
	return func(*dice) server {
		limiter := rate.NewLimiter(rate.Limit(perSecond), max(int(perSecond/10), 1))
		return func(now time.Duration) (time.Duration, error) {
			if now >= 0 && !limiter.Allow() {
				return 0, errThrottled
			}
			return 0, nil
		}
	}
}

// Stall is a queue, served at perSecond, that stops once for length. A client gives up on
// a request after timeout, but the server still does its work.
func Stall(perSecond float64, length, timeout time.Duration) Fault {
	return func(*dice) server {
		free := -time.Hour // when the last request in the queue will be done
		return func(now time.Duration) (time.Duration, error) {
			if free = max(free, now); free >= 0 {
				free = max(free, length)
			}
			if free += time.Duration(float64(time.Second) / perSecond); free-now > timeout {
				return timeout, context.DeadlineExceeded
			}
			return free - now, nil
		}
	}
}
