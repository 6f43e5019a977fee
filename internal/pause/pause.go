// Package pause waits on behalf of a context.
package pause

import (
	"context"
	"math"
	"math/rand/v2"
	"time"
)

// For waits for d. It returns ctx's error if ctx has ended by then.
func For(ctx context.Context, d time.Duration) error {
	Until(ctx, nil, d)
	return ctx.Err()
}

// Until waits for a signal, for at most d or until ctx ends. It reports whether the signal came.
func Until(ctx context.Context, signal <-chan struct{}, d time.Duration) bool {
	// Under testing/synctest, timers that are due from the start can crash the race detector.
	if d <= 0 {
		return false
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-signal:
		return true
	case <-timer.C:
	case <-ctx.Done():
	}
	return false
}

// Clear stops *timer, unless that is nil, and sets it to nil. It is for a timer that exists only while calls wait.
func Clear(timer **time.Timer) {
	if *timer != nil {
		(*timer).Stop()
		*timer = nil
	}
}

// NoDeadline is the time that is left to a context without a deadline.
const NoDeadline time.Duration = math.MaxInt64

// Left returns the time from now to ctx's deadline.
func Left(ctx context.Context, now time.Time) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return deadline.Sub(now)
	}
	return NoDeadline
}

// Outlasts reports whether a wait of d would reach ctx's deadline.
func Outlasts(ctx context.Context, d time.Duration) bool {
	deadline, ok := ctx.Deadline()
	return ok && d >= time.Until(deadline)
}

// Jitter returns a duration that is uniform in [0, limit), or 0 if there is none.
func Jitter(limit time.Duration) time.Duration {
	if limit <= 0 {
		return 0
	}
	return rand.N(limit)
}
