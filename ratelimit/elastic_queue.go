package ratelimit

import (
	"context"
	"math"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/queue"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/token"
)

// A request is a call of GetToken in an Elastic's queue.
type request struct {
	cost   uint
	answer answer // set when the request is served
}

// serve answers waiters from the front. It stops at the first that has to keep
// waiting, since letting cheaper ones pass could starve it.
func (e *Elastic) serve() {
	for w := e.waiters.First(); w != nil; w = e.waiters.First() {
		a, final := e.try(w.Value.cost)
		if !final {
			return
		}
		w.Value.answer = a
		e.waiters.Serve(w)
	}
}

// await is the rest of GetToken for a caller who has joined the queue.
func (e *Elastic) await(ctx context.Context, w *queue.Waiter[request]) (func() error, error) {
	timeout := time.NewTimer(e.maxWait)
	defer timeout.Stop()
	select {
	case <-w.Woken():
	case <-timeout.C:
	case <-ctx.Done():
	}
	ended := ctx.Err()

	// Whatever woke it, the waiter may have been served at the same moment.
	e.lockAndCatchUp()
	e.waiters.Leave(w)
	a := w.Value.answer
	if ended != nil {
		e.bucket.Refund(a.paid)
	}
	a.available = e.bucket.Remaining()
	e.serveAndUnlock()

	if ended != nil {
		return nil, token.Canceled(ended)
	}
	return e.reply(a, w.Value.cost)
}

// setAlarm sets a timer for when time alone can answer the first waiter: when
// the trickle has paid for it, or the capacity may have sunk below its cost.
func (e *Elastic) setAlarm() {
	if e.waiters.Len() == 0 {
		pause.Clear(&e.alarm)
		return
	}
	cost := e.waiters.First().Value.cost
	wait := time.Duration(math.MaxInt64)
	if e.trickle.Interval > 0 {
		// A refund may have made up the difference just now, and will then call wake.
		short := cost - min(e.bucket.Remaining(), cost-1)
		wait = saturate.Duration(e.trickle.Until(uint64(short)))
	}
	if cost > e.tokens {
		wait = min(wait, e.savings.untilNextSlot(e.now))
	}
	if e.alarm != nil {
		e.alarm.Reset(wait)
		return
	}
	e.alarm = time.AfterFunc(wait, e.wake)
}

// MayQueue is for those who write a quota whose GetToken can wait for tokens. Call it
// before waiting, and if it returns an error, return that.
//
// A retryer first asks for tokens without queueing, so that it can free the failed
// attempt's connection before a long wait. It then asks again, and MayQueue returns nil.
func MayQueue(ctx context.Context) error { return token.MayQueue(ctx) }
