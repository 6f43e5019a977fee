package budget

import (
	"sync"
	"time"
)

// A Clock tells the time. One that goes back mints nothing: the [Budget] refills
// again once it has caught up.
type Clock interface {
	Now() time.Time
}

// SystemClock is the [Clock] of package time.
type SystemClock struct{}

// Now returns time.Now().
func (SystemClock) Now() time.Time { return time.Now() }

// A ManualClock is a [Clock] that moves only when told to, for tests. It also drives
// [Budget.Wait], which waits in real time under any other Clock. It is safe for
// concurrent use.
type ManualClock struct {
	mu    sync.Mutex
	now   time.Time
	moved chan struct{} // if set, closed by the next Advance
}

// NewManualClock returns a clock that stands at start.
func NewManualClock(start time.Time) *ManualClock { return &ManualClock{now: start} }

// Now returns the time that the clock stands at.
func (c *ManualClock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

// Advance moves the clock by d, which may be negative.
func (c *ManualClock) Advance(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.now = c.now.Add(d)
	if c.moved != nil {
		close(c.moved)
		c.moved = nil
	}
}

// advanced returns a channel that the next Advance closes, or nil if c is nil.
func (c *ManualClock) advanced() <-chan struct{} {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.moved == nil {
		c.moved = make(chan struct{})
	}
	return c.moved
}
