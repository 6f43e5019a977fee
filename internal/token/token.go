// Package token has what every quota's GetToken returns.
package token

import (
	"sync"
	"sync/atomic"
)

// A Refunder takes tokens back.
type Refunder interface{ Refund(amount uint) }

// A ticket counts the releases made with it. A release func remembers the count
// it was issued at, so it is void for good once the count moves on, and the
// ticket can serve another. A flag for each func would be a second allocation.
type ticket struct {
	releases atomic.Uint64
	to       Refunder
	cost     uint
}

var tickets = sync.Pool{New: func() any { return new(ticket) }}

// Release returns a func that refunds cost the first time it is called.
func Release(to Refunder, cost uint) func() error {
	t := tickets.Get().(*ticket)
	t.to, t.cost = to, cost
	issued := t.releases.Load()
	return func() error {
		if t.releases.CompareAndSwap(issued, issued+1) {
			t.to.Refund(t.cost)
			t.to = nil
			tickets.Put(t)
		}
		return nil
	}
}

// Free is the release func of a token that cost nothing.
func Free() error { return nil }

// Canceled wraps the error of a context that ended before tokens were taken.
func Canceled(err error) error { return canceledError{err} }

type canceledError struct{ err error }

func (e canceledError) Error() string { return "no retry token taken: " + e.err.Error() }
func (e canceledError) Unwrap() error { return e.err }

// CanceledError tells the AWS SDK's retryer, and ours, not to retry.
func (canceledError) CanceledError() bool { return true }
