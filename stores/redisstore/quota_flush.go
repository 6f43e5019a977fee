package redisstore

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/storeguard"
)

// Flush sends the deposits and refunds made so far, and returns when the server has
// them and no background flush is under way. Call it before the process is frozen, as a
// Lambda is after each invocation.
//
// While the server is known to be down, Flush returns an error at once. The refunds, and the
// deposits of the last Window, are sent when it is back.
func (q *Quota) Flush(ctx context.Context) error {
	if q.guard.Down("") && !q.closed.Load() {
		q.flushAgain.set()
		return errors.New("redisstore: flushing the quota: the server is down")
	}
	// After Close there is no later chance, so even a server that is down is tried.
	if err := q.flush(ctx, storeguard.Options{Insist: true}); err != nil {
		return fmt.Errorf("redisstore: flushing the quota: %w", err)
	}
	// A background flush that a freeze interrupted would time out, and pass for an outage.
	select {
	case q.flushing <- struct{}{}:
		<-q.flushing
	case <-ctx.Done():
	}
	return nil
}

// Close flushes, even to a server that is down, and stops all background work. Every call of
// Close waits for that flush and returns its error. From then on the Quota acts as a local Elastic,
// but releasing a token of the fleet's still sends it back, and waits for the round trip.
func (q *Quota) Close() error { return q.closeOnce() }

func (q *Quota) shutDown() error {
	q.closed.Store(true)
	q.flushSoon.stop()
	q.flushAgain.stop()
	return q.Flush(context.Background())
}

func (q *Quota) flush(ctx context.Context, o storeguard.Options) error {
	// While the server fails, a flush of nothing still shows whether it is back.
	if q.ledger.upToDate() && !q.guard.Failing("") {
		return nil
	}
	return q.submit(ctx, o)
}

func (q *Quota) flushInBackground(a *alarm) {
	q.flushing <- struct{}{}
	defer func() { <-q.flushing }()
	if q.closed.Load() {
		return
	}
	a.due.Store(false)
	if q.flush(context.Background(), storeguard.Options{}) != nil {
		// Deposits are dated on arrival, so a long outage's would look like a burst of traffic.
		// Keep as many as still raise the local quota's capacity.
		q.ledger.deposits.Add(min(q.ledger.deposits.Swap(0), uint64(q.local.Capacity()-q.tokens)))
	}
}

// An alarm starts a background flush, a fixed time after it is first set.
type alarm struct {
	after time.Duration
	timer *time.Timer
	due   atomic.Bool // the timer is running, or its flush is about to start
}

func (q *Quota) newAlarm(after time.Duration) *alarm {
	a := &alarm{after: after}
	a.timer = time.AfterFunc(time.Hour, func() { q.flushInBackground(a) })
	a.timer.Stop()
	return a
}

func (a *alarm) set() {
	if !a.due.Load() && !a.due.Swap(true) {
		a.timer.Reset(a.after)
	}
}

// stop also keeps a from being set again.
func (a *alarm) stop() {
	a.due.Store(true)
	a.timer.Stop()
}
