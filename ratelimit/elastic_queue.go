package ratelimit

import (
	"container/list"
	"context"
	"math"
	"time"

	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/token"
)

// A waiter is a call of GetToken in an Elastic's queue. All but cost and answered
// is guarded by the Elastic's mu.
type waiter struct {
	cost     uint
	place    *list.Element
	answer   answer
	answered chan struct{} // closed when answer is final
}

func (e *Elastic) enqueue(cost uint) *waiter {
	w := &waiter{cost: cost, answered: make(chan struct{})}
	w.place = e.waiters.PushBack(w)
	return w
}

// serve answers waiters from the front. It stops at the first that has to wait
// on, since letting cheaper ones pass could starve it.
func (e *Elastic) serve() {
	for e.waiters.Len() > 0 {
		w := e.waiters.Front().Value.(*waiter)
		a, final := e.try(w.cost)
		if !final {
			return
		}
		w.answer = a
		e.waiters.Remove(w.place)
		close(w.answered)
	}
}

func (e *Elastic) await(ctx context.Context, w *waiter) (func() error, error) {
	timeout := time.NewTimer(e.maxWait)
	defer timeout.Stop()
	select {
	case <-w.answered:
	case <-timeout.C:
	case <-ctx.Done():
	}
	ended := ctx.Err()

	// Whatever woke it, the waiter may have been served at the same moment.
	e.lock()
	e.waiters.Remove(w.place)
	if ended != nil {
		e.bucket.Refund(w.answer.paid)
	}
	w.answer.available = e.bucket.Remaining()
	e.unlock()

	if ended != nil {
		return nil, token.Canceled(ended)
	}
	return e.reply(w.answer, w.cost)
}

// setAlarm arranges a visit for when time alone can settle the first waiter: when
// the trickle has paid for it, or the capacity may have sunk below its cost.
func (e *Elastic) setAlarm() {
	if e.waiters.Len() == 0 {
		if e.alarm != nil {
			e.alarm.Stop()
			e.alarm = nil
		}
		return
	}
	cost := e.waiters.Front().Value.(*waiter).cost
	wait := time.Duration(math.MaxInt64)
	if e.trickle.Interval > 0 {
		// A refund may have made up the difference just now; it is then about to wake.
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
