// Package budget limits first attempts to a rate, so that a client stays under a
// server's limit and says so plainly.
//
// [Budget] is the one to share between goroutines, and [Costs] prices HTTP requests
// for it. [Bucket] is the same idea as a plain value, without a clock.
package budget

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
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
// visibly, and [Budget.Wait] waits.
//
// It is safe for concurrent use, and belongs to one process. Make one with [New].
type Budget struct {
	capacity  uint
	perSecond float64
	clock     Clock     // nil for the system's
	start     time.Time // the system clock is read as the time since this

	turn     chan struct{} // full while a call of Wait is first in line
	refunded chan struct{} // wakes that call

	mu     sync.Mutex
	tokens uint
	drip   refill.Drip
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
	if inRange := o.PerSecond >= minPerSecond && o.PerSecond <= maxPerSecond; !inRange { // true for NaN
		return nil, fmt.Errorf("budget: PerSecond is %v, and must be from %v to %v", o.PerSecond, minPerSecond, maxPerSecond)
	}
	b := &Budget{
		capacity:  o.Capacity,
		perSecond: o.PerSecond,
		start:     time.Now(),
		turn:      make(chan struct{}, 1),
		refunded:  make(chan struct{}, 1),
		tokens:    o.Capacity,
		drip:      dripAt(o.PerSecond),
	}
	if _, system := o.Clock.(SystemClock); !system && o.Clock != nil {
		b.clock, b.latest = o.Clock, o.Clock.Now()
	}
	return b, nil
}

// lock takes mu and refills. It returns how far the clock is behind its latest
// reading, which is time that has been paid out already.
func (b *Budget) lock() (behind time.Duration) {
	var elapsed time.Duration
	if b.clock == nil {
		now := time.Since(b.start) // half the cost of time.Now
		b.mu.Lock()
		elapsed, b.sinceStart = now-b.sinceStart, max(now, b.sinceStart)
	} else {
		now := b.clock.Now()
		b.mu.Lock()
		if elapsed = now.Sub(b.latest); elapsed < 0 {
			return b.latest.Sub(now)
		}
		b.latest = now
	}
	if elapsed < 0 {
		return -elapsed
	}
	b.tokens += uint(b.drip.Advance(uint64(elapsed), uint64(b.capacity-b.tokens)))
	return 0
}

// take takes cost tokens and returns 0, or returns the wait until they are there.
func (b *Budget) take(cost uint) time.Duration {
	behind := b.lock()
	var wait time.Duration
	if cost <= b.tokens {
		b.tokens -= cost
	} else {
		wait = saturate.AddDuration(behind, saturate.Duration(b.drip.Until(uint64(cost-b.tokens))))
	}
	b.mu.Unlock()
	return wait
}

// TryConsume takes cost tokens, or none. It fails with an [ExhaustedError] when
// there are too few, and with [ErrTooCostly] when cost is above the capacity.
func (b *Budget) TryConsume(cost uint) error {
	if cost > b.capacity {
		return ErrTooCostly
	}
	if wait := b.take(cost); wait > 0 {
		return ExhaustedError{RetryAfter: wait}
	}
	return nil
}

// Wait takes cost tokens when they are there. Waiters are served in order of
// arrival, though TryConsume does not queue behind them.
//
// It takes nothing if it fails: with [ErrTooCostly], or with ctx's error. If the
// first in line cannot be served before its deadline, it fails at once, with an
// error that matches both context.DeadlineExceeded and [ExhaustedError].
func (b *Budget) Wait(ctx context.Context, cost uint) error {
	if cost > b.capacity {
		return ErrTooCostly
	}
	if err := ctx.Err(); err != nil || cost == 0 || len(b.turn) == 0 && b.take(cost) == 0 {
		return err
	}
	// Only the first in line watches the clock, so each token wakes one goroutine.
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-ctx.Done():
	}
	manual, _ := b.clock.(*ManualClock)
	for ctx.Err() == nil {
		advanced := manual.advanced() // before take, so that no Advance is missed
		wait := b.take(cost)
		if wait == 0 {
			return nil
		}
		var due <-chan time.Time
		if manual == nil {
			if pause.Outlasts(ctx, wait) {
				return fmt.Errorf("%w: %w", ExhaustedError{RetryAfter: wait}, context.DeadlineExceeded)
			}
			due = time.After(wait)
		}
		select {
		case <-due:
		case <-advanced:
		case <-b.refunded:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// Refund gives back cost tokens, for work that was not done. It stops at the capacity.
func (b *Budget) Refund(cost uint) {
	b.lock()
	b.tokens += min(cost, b.capacity-b.tokens)
	b.mu.Unlock()
	select {
	case b.refunded <- struct{}{}:
	default:
	}
}

// A Snapshot is the state of a [Budget] at one moment.
type Snapshot struct {
	Tokens, Capacity uint
	PerSecond        float64
}

// Snapshot returns the current state.
func (b *Budget) Snapshot() Snapshot {
	b.lock()
	defer b.mu.Unlock()
	return Snapshot{Tokens: b.tokens, Capacity: b.capacity, PerSecond: b.perSecond}
}

// String returns a status line such as "rate:57/60".
func (s Snapshot) String() string { return fmt.Sprintf("rate:%d/%d", s.Tokens, s.Capacity) }
