// Package batch lets concurrent callers share round trips. It adds no delay of its own:
// jobs gather only while earlier round trips are under way.
package batch

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/retryquota/retryquota/storeguard"
)

// A Queue sends jobs in flights. A flight departs when no other is under way, or when it
// is full. A key is in one flight at a time, so its jobs are sent in order of arrival.
//
// Set the exported fields before use. It has goroutines only while flights are under way.
type Queue[K comparable, J, R any] struct {
	MaxKeys    int // the most groups in a flight
	MaxFlights int // the most flights under way
	Send       func(context.Context, []*Group[K, J, R])

	mu        sync.Mutex
	latest    map[K]*Group[K, J, R] // each key's newest group, until that lands
	ready     []*Group[K, J, R]     // those that may depart, oldest first
	flying    int
	abandoned int           // flights that are still in Send, but no longer count as flying
	tripTime  time.Duration // of the last flight that was answered
}

// A Group is the jobs for one key in one flight, in order of arrival. Send sets either
// Err, or one result for each job.
type Group[K comparable, J, R any] struct {
	Key     K
	Jobs    []J
	Results []R
	Err     error

	seats  []*seat[J, R]    // once it has departed, one for each of Jobs
	flight *flight[K, J, R] // nil until then
}

// A seat is one call of Do.
type seat[J, R any] struct {
	job        J
	caller     context.Context
	deadline   time.Time // as in [storeguard.Call.Deadline], or zero
	gone, sent bool      // whether the caller has left, and the job has departed; guarded by the Queue's mu

	result R
	landed chan struct{}
}

// Do has job sent, and returns its result. If the caller of [storeguard.Do] leaves before the
// job has departed, the job is dropped. After that, Do waits for the answer until ctx ends.
func (q *Queue[K, J, R]) Do(ctx context.Context, key K, job J) (none R, _ error) {
	call := storeguard.CallOf(ctx)
	caller := call.Caller()
	s := &seat[J, R]{job: job, caller: caller, landed: make(chan struct{})}
	s.deadline, _ = call.Deadline()
	g := q.enqueue(ctx, key, s)

	select {
	case <-s.landed:
		return s.result, g.Err
	case <-caller.Done():
	case <-ctx.Done():
	}
	if sent := q.withdraw(s); !sent {
		return none, cmp.Or(ctx.Err(), caller.Err())
	}
	select {
	case <-s.landed:
		return s.result, g.Err
	case <-ctx.Done():
		g.flight.giveUp()
		return none, ctx.Err()
	}
}

// enqueue adds s to its key's group, which it returns, and starts the flights that are due.
func (q *Queue[K, J, R]) enqueue(ctx context.Context, key K, s *seat[J, R]) *Group[K, J, R] {
	q.mu.Lock()
	defer q.mu.Unlock()
	g := q.group(key)
	g.seats = append(g.seats, s)
	if q.flying == 0 { // the flight is this caller's alone, so it can carry the caller's trace
		q.depart(context.WithoutCancel(ctx))
	} else {
		q.depart(context.Background())
	}
	return g
}

// withdraw keeps s from being sent, and reports whether it has been already.
func (q *Queue[K, J, R]) withdraw(s *seat[J, R]) (sent bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	s.gone = true
	return s.sent
}

// group returns the group that a new job for key joins. q.mu is held.
func (q *Queue[K, J, R]) group(key K) *Group[K, J, R] {
	last := q.latest[key]
	if last != nil && last.flight == nil {
		return last
	}
	g := &Group[K, J, R]{Key: key}
	if last == nil { // otherwise it is ready when the flight that has its key lands
		q.ready = append(q.ready, g)
	}
	if q.latest == nil {
		q.latest = map[K]*Group[K, J, R]{}
	}
	q.latest[key] = g
	return g
}
