// Package batch lets concurrent callers share round trips. It adds no delay of its own:
// jobs gather only while earlier round trips are under way.
//
// A job is one caller's request. The jobs for one key form a [Group], and the groups that are
// sent together form a batch.
package batch

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/retryquota/retryquota/storeguard"
)

// A Queue sends jobs in batches. A batch is sent when no other is in flight, or when it
// is full. A key is in one batch at a time, so its jobs are sent in order of arrival.
//
// Set the exported fields before use. It has goroutines only while batches are in flight.
type Queue[K comparable, J, R any] struct {
	MaxKeys     int // the most groups in a batch
	MaxInFlight int // the most batches in flight
	Send        func(context.Context, []*Group[K, J, R])

	mu        sync.Mutex
	latest    map[K]*Group[K, J, R] // each key's newest group, until that is answered
	ready     []*Group[K, J, R]     // the groups that may be sent, oldest first
	inFlight  int
	abandoned int           // batches that are still in Send, but no longer count as in flight
	roundTrip time.Duration // of the last batch that was answered
}

// A Group is the jobs for one key in one batch, in order of arrival. Send sets either
// Err, or one result for each job.
type Group[K comparable, J, R any] struct {
	Key     K
	Jobs    []J
	Results []R
	Err     error

	waiters []*waiter[J, R] // once the group has been sent, one for each of Jobs
	batch   *batch[K, J, R] // nil until then
}

// A waiter is one call of Do.
type waiter[J, R any] struct {
	job      J
	caller   context.Context
	deadline time.Time // as in [storeguard.Call.Deadline], or zero

	// These are guarded by the Queue's mu.
	withdrawn bool // Do no longer wants the job sent
	sent      bool

	result R
	done   chan struct{} // closed when the result or the group's Err is set
}

// Do has job sent, and returns its result. If the caller of [storeguard.Do] leaves before the
// job has been sent, the job is dropped. After that, Do waits for the answer until ctx ends.
func (q *Queue[K, J, R]) Do(ctx context.Context, key K, job J) (none R, _ error) {
	call := storeguard.CallOf(ctx)
	w := &waiter[J, R]{job: job, caller: call.Caller(), done: make(chan struct{})}
	w.deadline, _ = call.Deadline()
	g := q.enqueue(ctx, key, w)

	select {
	case <-w.done:
		return w.result, g.Err
	case <-w.caller.Done():
	case <-ctx.Done():
	}
	if sent := q.withdraw(w); !sent {
		return none, cmp.Or(ctx.Err(), w.caller.Err())
	}
	select {
	case <-w.done:
		return w.result, g.Err
	case <-ctx.Done():
		g.batch.giveUp()
		return none, ctx.Err()
	}
}

// enqueue adds w to its key's group, which it returns, and sends the batches that are due.
func (q *Queue[K, J, R]) enqueue(ctx context.Context, key K, w *waiter[J, R]) *Group[K, J, R] {
	q.mu.Lock()
	defer q.mu.Unlock()
	g := q.group(key)
	g.waiters = append(g.waiters, w)
	if q.inFlight == 0 { // the batch is this caller's alone, so it can carry the caller's trace
		q.sendDue(context.WithoutCancel(ctx))
	} else {
		q.sendDue(context.Background())
	}
	return g
}

// withdraw keeps w's job from being sent, and reports whether it has been sent already.
func (q *Queue[K, J, R]) withdraw(w *waiter[J, R]) (sent bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	w.withdrawn = true
	return w.sent
}

// group returns the group that a new job for key joins. q.mu is held.
func (q *Queue[K, J, R]) group(key K) *Group[K, J, R] {
	last := q.latest[key]
	if last != nil && last.batch == nil {
		return last
	}
	g := &Group[K, J, R]{Key: key}
	if last == nil { // otherwise g becomes ready when the batch that has its key is over
		q.ready = append(q.ready, g)
	}
	if q.latest == nil {
		q.latest = map[K]*Group[K, J, R]{}
	}
	q.latest[key] = g
	return g
}

// sendDue starts the batches that are due, with the values of parent. q.mu is held.
func (q *Queue[K, J, R]) sendDue(parent context.Context) {
	for q.batchIsDue() {
		if b := q.nextBatch(parent); b != nil {
			go b.run()
		}
	}
}

// batchIsDue reports whether another batch may be sent now. q.mu is held.
func (q *Queue[K, J, R]) batchIsDue() bool {
	if q.inFlight == 0 {
		return len(q.ready) > 0
	}
	return len(q.ready) >= q.MaxKeys && q.inFlight < q.MaxInFlight
}

// nextBatch fills a batch, or returns nil if no job is left to send. q.mu is held.
func (q *Queue[K, J, R]) nextBatch(parent context.Context) *batch[K, J, R] {
	b := &batch[K, J, R]{q: q, began: time.Now()}
	for len(q.ready) > 0 && len(b.groups) < q.MaxKeys {
		g := q.ready[0]
		q.ready[0], q.ready = nil, q.ready[1:]
		b.add(g)
	}
	if len(b.groups) == 0 {
		return nil
	}
	b.ctx, b.cancel = context.WithCancel(parent)
	q.inFlight++
	return b
}
