package ratelimit

import (
	"sync/atomic"

	"github.com/retryquota/retryquota"
)

// QuotaExceededError is the error of a quota that cannot pay for a retry.
type QuotaExceededError = retryquota.QuotaExceededError

// lastRefusals saves an allocation on each refusal: a drained quota gives the same answer
// for each cost over and over, at the time when the client is busiest.
type lastRefusals [4]atomic.Value

func (r *lastRefusals) of(available, requested uint) error {
	want := QuotaExceededError{Available: available, Requested: requested}
	slot := &r[requested%uint(len(r))]
	boxed := slot.Load()
	if last, ok := boxed.(QuotaExceededError); !ok || last != want {
		boxed = want
		slot.Store(boxed)
	}
	return boxed.(error)
}
