package budget

import "github.com/retryquota/retryquota/internal/saturate"

// A Bucket is a token bucket as a plain value, for simulations, state machines and
// code with a clock of its own. It can be copied and compared with ==, has no lock,
// and never reads a clock.
//
// now is in any unit. A refill lands each time that now reaches a multiple of the
// interval. A now that goes back mints nothing, then or later. Arithmetic
// saturates. The zero value has capacity 0.
type Bucket struct {
	capacity, amount, interval uint64

	tokens  uint64
	refills uint64 // now / interval, at the latest now that took tokens
}

// NewBucket returns a full bucket that gains refillAmount tokens each
// refillInterval. Each argument is raised to at least 1.
func NewBucket(capacity, refillAmount, refillInterval uint64) Bucket {
	capacity = max(capacity, 1)
	return Bucket{capacity: capacity, amount: max(refillAmount, 1), interval: max(refillInterval, 1), tokens: capacity}
}

// Capacity returns the most tokens that the bucket can hold.
func (b *Bucket) Capacity() uint64 { return b.capacity }

// RefillAmount returns the tokens that each refill adds.
func (b *Bucket) RefillAmount() uint64 { return b.amount }

// RefillInterval returns the time between refills.
func (b *Bucket) RefillInterval() uint64 { return b.interval }

// at returns the bucket as it is at now.
func (b *Bucket) at(now uint64) Bucket {
	next := *b
	next.refills = max(b.refills, now/max(b.interval, 1))
	next.tokens = min(b.capacity, saturate.Add(b.tokens, saturate.Mul(next.refills-b.refills, b.amount)))
	return next
}

// Available returns the tokens in the bucket at now.
func (b *Bucket) Available(now uint64) uint64 { return b.at(now).tokens }

// TryAcquire takes all the given tokens, or none, and reports whether it took them.
func (b *Bucket) TryAcquire(now, tokens uint64) bool {
	next := b.at(now)
	if tokens > next.tokens {
		return false
	}
	next.tokens -= tokens
	*b = next
	return true
}

// TryAcquireOne is TryAcquire for one token.
func (b *Bucket) TryAcquireOne(now uint64) bool { return b.TryAcquire(now, 1) }

// RetryAfter returns exactly how long after now TryAcquire will succeed, and takes
// nothing. ok is false if tokens exceeds the capacity.
func (b *Bucket) RetryAfter(now, tokens uint64) (wait uint64, ok bool) {
	next := b.at(now)
	switch {
	case tokens > b.capacity:
		return 0, false
	case tokens <= next.tokens:
		return 0, true
	}
	// The wait is the rest of this interval, and the whole ones between that and the last refill
	// that is needed. Counting from time 0 instead could overflow.
	between := saturate.Add(next.refills-now/b.interval, (tokens-next.tokens-1)/b.amount)
	return saturate.Add(b.interval-now%b.interval, saturate.Mul(between, b.interval)), true
}
