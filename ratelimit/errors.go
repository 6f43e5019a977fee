package ratelimit

import (
	"sync/atomic"

	"github.com/retryquota/retryquota"
)

// QuotaExceededError is the error of a quota that cannot pay for a retry.
type QuotaExceededError = retryquota.QuotaExceededError

// lastRefusal saves an allocation on each refusal: a drained quota gives the same
// answer over and over, at the time when the client is busiest.
type lastRefusal struct{ boxed atomic.Value }

func (r *lastRefusal) of(available, requested uint) error {
	want := QuotaExceededError{Available: available, Requested: requested}
	boxed := r.boxed.Load()
	if last, ok := boxed.(QuotaExceededError); !ok || last != want {
		boxed = want
		r.boxed.Store(boxed)
	}
	return boxed.(error)
}
