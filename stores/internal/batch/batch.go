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

	seats  []*seat[J]
	flight *flight[K, J, R] // nil until it departs
	landed chan struct{}
}

// A seat is one call of Do.
type seat[J any] struct {
	job      J
	deadline time.Time // the caller's, or zero
	gone     bool      // the caller left before the job was sent
	sent     bool
	place    int // in Jobs, once sent
}

// Do has job sent, and returns its result. A job whose caller leaves in time is not sent.
func (q *Queue[K, J, R]) Do(ctx context.Context, key K, job J) (result R, err error) {
	call, s := storeguard.CallOf(ctx), &seat[J]{job: job}
	s.deadline, _ = call.Caller().Deadline()

	q.mu.Lock()
	g, idle := q.group(key), q.flying == 0
	g.seats = append(g.seats, s)
	parent := context.Background()
	if idle { // the flight is this caller's alone, so it can carry the caller's trace
		parent = context.WithoutCancel(ctx)
	}
	f := q.depart(parent)
	q.mu.Unlock()

	if deadline, ok := call.Deadline(); ok && idle && q.HonoursDeadlines {
		if next := f.fly(withDeadline{ctx, deadline}); next != nil {
			go next.flyAll()
		}
		return g.result(s)
	}
	if f != nil {
		go f.flyAll()
	}
	if err := q.await(ctx, call, g, s); err != nil {
		return result, err
	}
	return g.result(s)
}

// withDeadline shows the client when a guarded call's context will end.
type withDeadline struct {
	context.Context
	deadline time.Time
}

func (c withDeadline) Deadline() (time.Time, bool) { return c.deadline, true }

func (g *Group[K, J, R]) result(s *seat[J]) (result R, err error) {
	if g.Err != nil {
		return result, g.Err
	}
	return g.Results[s.place], nil
}

// await returns nil once s has been sent and has landed.
func (q *Queue[K, J, R]) await(ctx context.Context, call *storeguard.Call, g *Group[K, J, R], s *seat[J]) error {
	select {
	case <-g.landed:
		if s.sent {
			return nil
		}
		<-call.Caller().Done() // s was not sent because its caller's deadline is near
	case <-call.Caller().Done():
	case <-ctx.Done():
	}
	sent := q.withdraw(s)
	switch {
	case ctx.Err() != nil:
		if sent {
			g.flight.giveUp()
		}
		return ctx.Err()
	case sent:
		return call.Leave(func() error { return g.outcome(ctx) })
	}
	return call.Leave(nil)
}

// outcome waits for g, which has departed, on behalf of a caller who has left.
func (g *Group[K, J, R]) outcome(ctx context.Context) error {
	select {
	case <-g.landed:
		return g.Err
	case <-ctx.Done():
		g.flight.giveUp()
		return ctx.Err()
	}
}

// withdraw keeps s from being sent, and reports whether it is too late for that.
func (q *Queue[K, J, R]) withdraw(s *seat[J]) (sent bool) {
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
	g := &Group[K, J, R]{Key: key, landed: make(chan struct{})}
	if last == nil { // otherwise it is ready when the flight that has its key lands
		q.ready = append(q.ready, g)
	}
	if q.latest == nil {
		q.latest = map[K]*Group[K, J, R]{}
	}
	q.latest[key] = g
	return g
}
