// Package budget limits first attempts to a rate, so that a client stays under a
// server's limit. A refusal says how long to wait.
//
// [Budget] is the one to share between goroutines, and [Costs] prices HTTP requests
// for it. [Bucket] is the same idea as a plain value, without a clock.
package budget

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/retryquota/retryquota/internal/queue"
	"github.com/retryquota/retryquota/internal/refill"
	"github.com/retryquota/retryquota/internal/saturate"
)

// Options configures a [Budget].
type Options struct {
	// Capacity is the starting balance and the largest burst. The default is 60.
	Capacity uint

	// PerSecond is the rate at which tokens accrue, evenly. The default is 1, and
	// the range is 1e-9 to 1e18. A fraction such as 1.0/3 is taken exactly.
	PerSecond float64

	// Clock tells the time. The default, also for nil, is [SystemClock].
	Clock Clock
}

// A Budget is a token bucket that time refills. In any span of time it admits at
// most Capacity + PerSecond × span, plus refunds. [Budget.TryConsume] refuses
// at once, and [Budget.Wait] waits.
//
// It is safe for concurrent use, and belongs to one process. Make one with [New].
type Budget struct {
	capacity  uint
	perSecond float64
	clock     Clock     // nil for the system's
	start     time.Time // the system clock is read as the time since this

	mu      sync.Mutex
	tokens  uint
	drip    refill.Drip
	waiters queue.Queue[request]
	// The latest reading of the system clock, or of any other.
	sinceStart time.Duration
	latest     time.Time
}

// New returns a full Budget, or an error that names the option at fault.
func New(optFns ...func(*Options)) (*Budget, error) {
	o := Options{Capacity: 60, PerSecond: 1, Clock: SystemClock{}}
	for _, fn := range optFns {
		fn(&o)
	}
	if o.Capacity == 0 {
		return nil, errors.New("budget: Capacity must be at least 1")
	}
	if inRange := o.PerSecond >= minPerSecond && o.PerSecond <= maxPerSecond; !inRange { // NaN is not
		return nil, fmt.Errorf("budget: PerSecond is %v, and must be from %v to %v", o.PerSecond, minPerSecond, maxPerSecond)
	}
	b := &Budget{
		capacity:  o.Capacity,
		perSecond: o.PerSecond,
		start:     time.Now(),
		tokens:    o.Capacity,
		drip:      dripAt(o.PerSecond),
	}
	if _, system := o.Clock.(SystemClock); !system && o.Clock != nil {
		b.clock, b.latest = o.Clock, o.Clock.Now()
	}
	return b, nil
}

// lockAndRefill takes mu, and adds the tokens that have accrued. If the clock has gone back, it
// returns how far. No tokens accrue until the clock has made that up.
func (b *Budget) lockAndRefill() (behind time.Duration) {
	var elapsed time.Duration
	if b.clock == nil {
		now := time.Since(b.start) // half the cost of time.Now
		b.mu.Lock()
		elapsed, b.sinceStart = now-b.sinceStart, max(now, b.sinceStart)
	} else {
		now := b.clock.Now()
		b.mu.Lock()
		if now.Before(b.latest) {
			return b.latest.Sub(now)
		}
		elapsed, b.latest = now.Sub(b.latest), now
	}
	if elapsed < 0 {
		return -elapsed
	}
	if b.waiters.Len() > 0 {
		elapsed = b.serve(elapsed)
	}
	b.tokens += uint(b.drip.Advance(uint64(elapsed), uint64(b.capacity-b.tokens)))
	return 0
}

// until returns the time that the balance takes to reach cost, which is above it.
func (b *Budget) until(cost uint) time.Duration {
	return saturate.Duration(b.drip.Until(uint64(cost - b.tokens)))
}

// TryConsume takes cost tokens, or none. It fails with an [ExhaustedError] when
// there are too few, and with [ErrTooCostly] when cost is above the capacity.
func (b *Budget) TryConsume(cost uint) error {
	if cost > b.capacity {
		return ErrTooCostly
	}
	behind := b.lockAndRefill()
	if cost <= b.tokens {
		b.tokens -= cost
		b.mu.Unlock()
		return nil
	}
	wait := saturate.AddDuration(behind, b.until(cost))
	b.mu.Unlock()
	return ExhaustedError{RetryAfter: wait}
}

// Refund gives back cost tokens, for work that was not done. It stops at the capacity.
func (b *Budget) Refund(cost uint) {
	b.lockAndRefill()
	defer b.mu.Unlock()
	b.tokens += min(cost, b.capacity-b.tokens)
	b.serve(0)
	b.wakeFirst()
}

// A Snapshot is the state of a [Budget] at one moment.
type Snapshot struct {
	Tokens, Capacity uint
	PerSecond        float64
}

// Snapshot returns the current state.
func (b *Budget) Snapshot() Snapshot {
	b.lockAndRefill()
	defer b.mu.Unlock()
	return Snapshot{Tokens: b.tokens, Capacity: b.capacity, PerSecond: b.perSecond}
}

// String returns a status line such as "rate:57/60".
func (s Snapshot) String() string { return fmt.Sprintf("rate:%d/%d", s.Tokens, s.Capacity) }
