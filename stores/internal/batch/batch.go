// Package batch lets concurrent callers share round trips. It adds no delay of its own:
// jobs gather only while earlier round trips are under way.
package batch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/retryquota/retryquota/internal/guard"
)

// maxAbandoned bounds the calls of Send that go on after losing their turn.
const maxAbandoned = 4

// A Queue sends jobs in flights, one flight at a time. One whose callers have all left
// loses its turn, so that a dead connection does not hold up the rest.
//
// Set the exported fields before use. It has a goroutine only while jobs are waiting.
type Queue[K comparable, J, R any] struct {
	MaxKeys int // the most groups in a flight
	Send    func(context.Context, []*Group[K, J, R])

	mu        sync.Mutex
	busy      bool // a flight has the turn
	abandoned int
	answered  time.Time             // when a flight last landed well, while others waited
	boarding  []*flight[K, J, R]    // oldest first
	byKey     map[K]*Group[K, J, R] // the groups of those flights
}

// A Group is the jobs for one key in one flight, in order of arrival. Send sets either
// Err, or one result for each job.
type Group[K comparable, J, R any] struct {
	Key     K
	Jobs    []J
	Results []R
	Err     error

	flight *flight[K, J, R]
	seats  []*seat[J] // while boarding
}

type seat[J any] struct {
	job   J
	left  bool // its caller has
	place int  // in Jobs
}

// A flight is the groups that one call of Send gets.
type flight[K comparable, J, R any] struct {
	q       *Queue[K, J, R]
	groups  []*Group[K, J, R]
	callers int // who are still waiting
	landed  chan struct{}

	// These are set on departure.
	ctx     context.Context
	cancel  context.CancelFunc
	headway time.Time

	turnOver bool // it has landed, or been abandoned
}

// Headway implements guard.Queue.
func (f *flight[K, J, R]) Headway() time.Time {
	f.q.mu.Lock()
	defer f.q.mu.Unlock()
	if f.cancel != nil {
		return f.headway
	}
	return f.q.answered
}

// Do has job sent, and returns its result. A job whose context ends in time is not sent.
func (q *Queue[K, J, R]) Do(ctx context.Context, key K, job J) (result R, err error) {
	q.mu.Lock()
	if !q.busy {
		q.busy = true
		q.mu.Unlock()
		g := &Group[K, J, R]{Key: key, Jobs: []J{job}}
		if next := q.fly(ctx, &flight[K, J, R]{groups: []*Group[K, J, R]{g}}); next != nil {
			go q.drain(next)
		}
		return g.result(0)
	}
	g, s := q.group(key), &seat[J]{job: job}
	f := g.flight
	g.seats = append(g.seats, s)
	f.callers++
	q.mu.Unlock()

	guard.Queued(ctx, f)
	select {
	case <-f.landed:
		return g.result(s.place)
	case <-ctx.Done():
		q.mu.Lock()
		defer q.mu.Unlock()
		s.left = true
		if f.callers--; f.callers == 0 && f.cancel != nil {
			f.cancel() // also stops the client from sending it again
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

// group returns key's group in a flight that is still boarding.
func (q *Queue[K, J, R]) group(key K) *Group[K, J, R] {
	if g := q.byKey[key]; g != nil {
		return g
	}
	if n := len(q.boarding); n == 0 || len(q.boarding[n-1].groups) == q.MaxKeys {
		q.boarding = append(q.boarding, &flight[K, J, R]{q: q, landed: make(chan struct{})})
	}
	if q.byKey == nil {
		q.byKey = map[K]*Group[K, J, R]{}
	}
	g := &Group[K, J, R]{Key: key, flight: q.boarding[len(q.boarding)-1]}
	g.flight.groups, q.byKey[key] = append(g.flight.groups, g), g
	return g
}

// drain flies f, and then each flight that the turn passes to.
func (q *Queue[K, J, R]) drain(f *flight[K, J, R]) {
	for f != nil {
		next := q.fly(f.ctx, f)
		f.cancel()
		close(f.landed)
		f = next
	}
}

// fly sends f, which has the turn. It returns the flight that the turn passes to, or nil.
func (q *Queue[K, J, R]) fly(ctx context.Context, f *flight[K, J, R]) (next *flight[K, J, R]) {
	stop := context.AfterFunc(ctx, func() { q.abandon(f) })
	func() {
		defer guard.Recover(func(err error) {
			for _, g := range f.groups {
				g.Err = err
			}
		})
		q.Send(ctx, f.groups)
	}()
	stop()

	q.mu.Lock()
	defer q.mu.Unlock()
	if f.turnOver {
		q.abandoned--
		return nil
	}
	if f.turnOver = true; len(q.boarding) > 0 && slices.ContainsFunc(f.groups, func(g *Group[K, J, R]) bool { return g.Err == nil }) {
		q.answered = time.Now()
	}
	return q.passTurn()
}

func (q *Queue[K, J, R]) abandon(f *flight[K, J, R]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !f.turnOver && q.abandoned < maxAbandoned {
		f.turnOver = true
		q.abandoned++
		if next := q.passTurn(); next != nil {
			go q.drain(next)
		}
	}
}

// passTurn gives the turn to the oldest flight that anyone is waiting for, if there is one.
// q.mu is held.
func (q *Queue[K, J, R]) passTurn() *flight[K, J, R] {
	for len(q.boarding) > 0 {
		f := q.boarding[0]
		q.boarding[0], q.boarding = nil, q.boarding[1:]
		if q.closeDoors(f); f.callers > 0 {
			f.ctx, f.cancel = context.WithCancel(context.Background())
			f.headway = q.answered
			return f
		}
	}
	q.busy = false
	return nil
}

// closeDoors drops the jobs whose callers have left. They were answered some other way,
// and a call that was refused must not be counted afterwards.
func (q *Queue[K, J, R]) closeDoors(f *flight[K, J, R]) {
	f.groups = slices.DeleteFunc(f.groups, func(g *Group[K, J, R]) bool {
		delete(q.byKey, g.Key)
		g.Jobs = make([]J, 0, len(g.seats))
		for _, s := range g.seats {
			if !s.left {
				s.place, g.Jobs = len(g.Jobs), append(g.Jobs, s.job)
			}
		}
		return len(g.Jobs) == 0
	})
}
