// Package batch lets concurrent callers share round trips. It adds no delay of its own:
// jobs gather only while earlier round trips are under way.
package batch

import (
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

	// HonoursDeadlines says that Send returns by its context's deadline. A lone job is
	// then sent on its caller's goroutine.
	HonoursDeadlines bool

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
	deadline   time.Time // the caller's, or zero
	gone, sent bool      // whether the caller has left, and the job has departed; guarded by the Queue's mu

	result R
	landed chan struct{}
}

// Do has job sent, and returns its result. A job whose caller leaves in time is not sent.
func (q *Queue[K, J, R]) Do(ctx context.Context, key K, job J) (none R, _ error) {
	call, s := storeguard.CallOf(ctx), &seat[J, R]{job: job, landed: make(chan struct{})}
	s.deadline, _ = call.Caller().Deadline()

	q.mu.Lock()
	g := q.group(key)
	g.seats = append(g.seats, s)
	var own *flight[K, J, R]
	if q.flying == 0 { // the flight is this caller's alone, so it can carry the caller's trace
		own = q.nextFlight(context.WithoutCancel(ctx))
	}
	q.depart()
	q.mu.Unlock()

	if own != nil {
		if deadline, ok := call.Deadline(); ok && q.HonoursDeadlines {
			ctx, cancel := context.WithDeadline(ctx, deadline)
			defer cancel()
			own.fly(ctx)
			return s.result, g.Err
		}
		go own.fly(own.ctx)
	}
	select {
	case <-s.landed:
		return s.result, g.Err
	case <-call.Caller().Done():
	case <-ctx.Done():
	}

	q.mu.Lock()
	s.gone = true // so s.sent no longer changes
	q.mu.Unlock()
	switch {
	case !s.sent && ctx.Err() == nil:
		return none, call.Leave(nil)
	case ctx.Err() == nil:
		return none, call.Leave(func() error { return g.outcome(ctx, s) })
	case s.sent:
		g.flight.giveUp()
	}
	return none, ctx.Err()
}

// outcome waits for s, which was sent, on behalf of a caller who has left.
func (g *Group[K, J, R]) outcome(ctx context.Context, s *seat[J, R]) error {
	select {
	case <-s.landed:
		return g.Err
	case <-ctx.Done():
		g.flight.giveUp()
		return ctx.Err()
	}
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
