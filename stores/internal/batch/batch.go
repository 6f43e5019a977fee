// Package batch lets concurrent callers share round trips. It adds no delay of its
// own: jobs gather only while earlier round trips are under way.
package batch

import (
	"context"
	"sync"
)

// A Group is the jobs for one key in one flight, in order of arrival. Send sets
// either Err, or one result for each job.
type Group[K comparable, J, R any] struct {
	Key     K
	Jobs    []J
	Results []R
	Err     error

	flight *flight[K, J, R]
}

// A flight is the groups that one call of Send gets.
type flight[K comparable, J, R any] struct {
	groups  []*Group[K, J, R]
	callers int                // who are still waiting
	cancel  context.CancelFunc // set on departure
	landed  chan struct{}
}

// A Queue sends jobs in flights. Set the exported fields before use. It has a
// goroutine only while jobs are waiting.
type Queue[K comparable, J, R any] struct {
	Lanes   int // the most flights under way at once
	MaxKeys int // the most groups in a flight
	Send    func(context.Context, []*Group[K, J, R])

	mu       sync.Mutex
	busy     int                   // lanes; all of them, if any flight is boarding
	boarding []*flight[K, J, R]    // oldest first
	byKey    map[K]*Group[K, J, R] // the groups of those flights
}

// Do has job sent, and returns its result.
func (q *Queue[K, J, R]) Do(ctx context.Context, key K, job J) (result R, err error) {
	q.mu.Lock()
	if q.busy < q.Lanes {
		q.busy++
		q.mu.Unlock()
		return q.sendAlone(ctx, key, job)
	}
	g := q.group(key)
	f, place := g.flight, len(g.Jobs)
	g.Jobs = append(g.Jobs, job)
	f.callers++
	q.mu.Unlock()

	select {
	case <-f.landed:
		return g.result(place)
	case <-ctx.Done():
		q.mu.Lock()
		defer q.mu.Unlock()
		if f.callers--; f.callers == 0 && f.cancel != nil {
			f.cancel() // stops the client from sending it again
		}
		return result, ctx.Err()
	}
}

func (g *Group[K, J, R]) result(place int) (result R, err error) {
	if g.Err != nil {
		return result, g.Err
	}
	return g.Results[place], nil
}

func (q *Queue[K, J, R]) sendAlone(ctx context.Context, key K, job J) (R, error) {
	defer func() {
		if ctx, f := q.depart(); f != nil {
			go q.drain(ctx, f)
		}
	}()
	g := &Group[K, J, R]{Key: key, Jobs: []J{job}}
	q.Send(ctx, []*Group[K, J, R]{g})
	return g.result(0)
}

// group returns key's group in a flight that is still boarding.
func (q *Queue[K, J, R]) group(key K) *Group[K, J, R] {
	if g := q.byKey[key]; g != nil {
		return g
	}
	if n := len(q.boarding); n == 0 || len(q.boarding[n-1].groups) == q.MaxKeys {
		q.boarding = append(q.boarding, &flight[K, J, R]{landed: make(chan struct{})})
	}
	if q.byKey == nil {
		q.byKey = map[K]*Group[K, J, R]{}
	}
	g := &Group[K, J, R]{Key: key, flight: q.boarding[len(q.boarding)-1]}
	g.flight.groups, q.byKey[key] = append(g.flight.groups, g), g
	return g
}

// depart gives the caller's lane to the oldest flight that anyone is waiting for, or
// frees the lane if there is none.
func (q *Queue[K, J, R]) depart() (context.Context, *flight[K, J, R]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.boarding) > 0 {
		f := q.boarding[0]
		q.boarding[0], q.boarding = nil, q.boarding[1:]
		for _, g := range f.groups {
			delete(q.byKey, g.Key)
		}
		if f.callers > 0 {
			var ctx context.Context
			ctx, f.cancel = context.WithCancel(context.Background())
			return ctx, f
		}
	}
	q.busy--
	return nil, nil
}

func (q *Queue[K, J, R]) drain(ctx context.Context, f *flight[K, J, R]) {
	for ; f != nil; ctx, f = q.depart() {
		q.Send(ctx, f.groups)
		f.cancel()
		close(f.landed)
	}
}
