package budget

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/toolate"
)

// A request is a call of Wait in a Budget's queue.
type request struct {
	cost uint
	paid bool
}

// Wait takes cost tokens when they are there. Waiters are served in order of
// arrival, though TryConsume does not queue behind them. Those that a late timer has
// kept waiting leave together, so that none of the rate is lost.
//
// It takes nothing if it fails: with [ErrTooCostly], or with ctx's error. If the tokens
// do not come before ctx's deadline, the error matches both context.DeadlineExceeded and
// [ExhaustedError], and package retry does not retry it. The first in line fails as soon
// as it knows that.
func (b *Budget) Wait(ctx context.Context, cost uint) error {
	if cost > b.capacity {
		return ErrTooCostly
	}
	switch err := ctx.Err(); {
	case errors.Is(err, context.DeadlineExceeded):
		return toolate.Error(nil)
	case err != nil, cost == 0:
		return err
	}
	b.lockAndRefill()
	if b.waiters.Len() == 0 && cost <= b.tokens {
		b.tokens -= cost
		b.mu.Unlock()
		return nil
	}
	w := b.waiters.Join(request{cost: cost})
	b.mu.Unlock()
	return b.await(ctx, w)
}

// await returns when w has been paid, or its caller has to give up.
func (b *Budget) await(ctx context.Context, w *queue.Waiter[request]) error {
	manual, _ := b.clock.(*ManualClock)
	for {
		advanced := manual.advanced() // before the clock is read, so that no Advance is missed
		ended := ctx.Err()
		behind := b.lockAndRefill()
		if w.Value.paid {
			b.mu.Unlock()
			return nil
		}
		first := b.waiters.First()
		wait := saturate.AddDuration(behind, b.until(max(first.Value.cost, w.Value.cost)))
		b.mu.Unlock()

		// A ManualClock may jump at any moment, so under one no wait is known to be too long.
		waitIsKnown := first == w && manual == nil
		tooLate := waitIsKnown && pause.Outlasts(ctx, wait)

		// Only the first in line watches the clock, so each token wakes one goroutine.
		var due <-chan time.Time
		switch {
		case errors.Is(ended, context.DeadlineExceeded), tooLate:
			return b.leave(w, toolate.Error(ExhaustedError{RetryAfter: wait}))
		case ended != nil:
			return b.leave(w, ended)
		case first != w:
			advanced = nil
		case manual == nil:
			due = time.After(wait)
		}
		select {
		case <-due:
		case <-advanced:
		case <-w.Woken():
		case <-ctx.Done():
		}
	}
}

// leave takes w out of the queue and returns err, or nil if w has been paid meanwhile.
func (b *Budget) leave(w *queue.Waiter[request], err error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.waiters.Leave(w) {
		return nil
	}
	b.serve(0)
	b.wakeFirst()
	return err
}

// serve pays the waiters whose tokens are there or come within elapsed, and returns the
// part of elapsed that is left. Each is paid at the moment when it was due. Refilling
// first would stop at the capacity, and lose the tokens of those behind.
//
// Afterwards the first waiter, if there is one, costs more than the balance.
func (b *Budget) serve(elapsed time.Duration) time.Duration {
	first := b.waiters.First()
	for w := first; w != nil; w = b.waiters.First() {
		if cost := w.Value.cost; cost > b.tokens {
			due := b.drip.Until(uint64(cost - b.tokens))
			if due > uint64(elapsed) {
				break
			}
			elapsed -= time.Duration(due)
			b.tokens += uint(b.drip.Advance(due, uint64(math.MaxUint-b.tokens)))
		}
		b.tokens -= w.Value.cost
		w.Value.paid = true
		b.waiters.Serve(w)
	}
	b.tokens = min(b.tokens, b.capacity)
	if b.waiters.First() != first {
		b.wakeFirst()
	}
	return elapsed
}

// wakeFirst has the first waiter work out its wait again.
func (b *Budget) wakeFirst() {
	if w := b.waiters.First(); w != nil {
		w.Wake()
	}
}
