package batch

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// maxAbandoned bounds the calls of Send that go on after all their waiters have given up.
const maxAbandoned = 4

// A batch is the groups that one call of Send gets.
type batch[K comparable, J, R any] struct {
	groups []*Group[K, J, R]
	q      *Queue[K, J, R]
	ctx    context.Context
	cancel context.CancelFunc
	began  time.Time

	// These are guarded by q.mu.
	awaited int  // the jobs that have not been given up
	over    bool // Send has returned, or the batch has been abandoned
}

// add puts g in the batch, without the jobs whose callers have left: a call that failed must
// not be counted afterwards. q.mu is held.
//
// In a backlog, add also skips the jobs whose deadline will pass during the round trip.
// Otherwise every place would go to a job that is about to expire.
func (b *batch[K, J, R]) add(g *Group[K, J, R]) {
	q := b.q
	backlog := len(q.ready) >= q.MaxKeys
	answerAt := b.began.Add(q.roundTrip + q.roundTrip/4)
	g.waiters = slices.DeleteFunc(g.waiters, func(w *waiter[J, R]) bool {
		if w.withdrawn || w.caller.Err() != nil {
			return true
		}
		tooLate := !w.deadline.IsZero() && w.deadline.Before(answerAt)
		return backlog && tooLate
	})
	if len(g.waiters) == 0 {
		delete(q.latest, g.Key)
		return
	}
	g.batch = b
	g.Jobs = make([]J, len(g.waiters))
	for i, w := range g.waiters {
		w.sent, g.Jobs[i] = true, w.job
	}
	b.groups = append(b.groups, g)
	b.awaited += len(g.Jobs)
}

// run sends the batch, and gives each waiter its result.
func (b *batch[K, J, R]) run() {
	b.send()
	b.cancel()

	q := b.q
	q.mu.Lock()
	if slices.ContainsFunc(b.groups, func(g *Group[K, J, R]) bool { return g.Err == nil }) {
		q.roundTrip = time.Since(b.began)
	}
	if b.over {
		q.abandoned--
	} else {
		b.makeWay()
	}
	q.mu.Unlock()

	for _, g := range b.groups {
		for i, w := range g.waiters {
			if g.Err == nil {
				w.result = g.Results[i]
			}
			close(w.done)
		}
	}
}

// send calls Send. It turns a panic into an error, since no caller could recover it on this goroutine.
func (b *batch[K, J, R]) send() {
	defer func() {
		if p := recover(); p != nil {
			for _, g := range b.groups {
				g.Err = fmt.Errorf("the store's client panicked: %v", p)
			}
		}
	}()
	b.q.Send(b.ctx, b.groups)
}

// giveUp notes that one job's answer is no longer awaited. After the last, the batch is
// abandoned, so that a dead connection does not hold up other jobs.
func (b *batch[K, J, R]) giveUp() {
	b.q.mu.Lock()
	defer b.q.mu.Unlock()
	b.awaited--
	if b.awaited > 0 || b.over {
		return
	}
	b.cancel() // also stops the client from sending it again
	if b.q.abandoned < maxAbandoned {
		b.q.abandoned++
		b.makeWay()
	}
}

// makeWay gives the batch's place and its keys to the next batches. q.mu is held.
func (b *batch[K, J, R]) makeWay() {
	q := b.q
	b.over = true
	q.inFlight--
	for _, g := range b.groups {
		if waiting := q.latest[g.Key]; waiting != g {
			q.ready = append(q.ready, waiting)
		} else {
			delete(q.latest, g.Key)
		}
	}
	q.sendDue(context.Background())
}
