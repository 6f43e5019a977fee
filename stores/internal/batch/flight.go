package batch

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// maxAbandoned bounds the calls of Send that go on after everyone has given them up.
const maxAbandoned = 4

// A flight is the groups that one call of Send gets.
type flight[K comparable, J, R any] struct {
	groups   []*Group[K, J, R]
	q        *Queue[K, J, R]
	ctx      context.Context
	cancel   context.CancelFunc
	departed time.Time

	// These are guarded by q.mu.
	awaited int  // the jobs that have not been given up
	over    bool // it has landed, or been abandoned
}

// depart starts the flights that are due, with the values of parent. q.mu is held.
func (q *Queue[K, J, R]) depart(parent context.Context) {
	for len(q.ready) > 0 && q.flying == 0 || len(q.ready) >= q.MaxKeys && q.flying < q.MaxFlights {
		if f := q.nextFlight(parent); f != nil {
			go f.fly()
		}
	}
}

// nextFlight fills a flight, or returns nil if no job is left to send. q.mu is held.
func (q *Queue[K, J, R]) nextFlight(parent context.Context) *flight[K, J, R] {
	f := &flight[K, J, R]{q: q, departed: time.Now()}
	for len(q.ready) > 0 && len(f.groups) < q.MaxKeys {
		g := q.ready[0]
		q.ready[0], q.ready = nil, q.ready[1:]
		f.board(g)
	}
	if len(f.groups) == 0 {
		return nil
	}
	f.ctx, f.cancel = context.WithCancel(parent)
	q.flying++
	return f
}

// board adds g to f, without the jobs whose callers have left: a call that failed must
// not be counted afterwards. In a backlog, it also leaves behind those whose deadline will
// pass during the trip. Otherwise every place would go to a job that is about to expire.
func (f *flight[K, J, R]) board(g *Group[K, J, R]) {
	q := f.q
	backlog, landing := len(q.ready) >= q.MaxKeys, f.departed.Add(q.tripTime+q.tripTime/4)
	g.seats = slices.DeleteFunc(g.seats, func(s *seat[J, R]) bool {
		tooLate := !s.deadline.IsZero() && s.deadline.Before(landing)
		return s.gone || s.caller.Err() != nil || backlog && tooLate
	})
	if len(g.seats) == 0 {
		delete(q.latest, g.Key)
		return
	}
	g.flight, g.Jobs, f.groups = f, make([]J, len(g.seats)), append(f.groups, g)
	for i, s := range g.seats {
		s.sent, g.Jobs[i] = true, s.job
	}
	f.awaited += len(g.Jobs)
}

// fly sends f, and lands it.
func (f *flight[K, J, R]) fly() {
	f.send()
	f.cancel()

	q := f.q
	q.mu.Lock()
	if slices.ContainsFunc(f.groups, func(g *Group[K, J, R]) bool { return g.Err == nil }) {
		q.tripTime = time.Since(f.departed)
	}
	if f.over {
		q.abandoned--
	} else {
		f.makeWay()
	}
	q.mu.Unlock()

	for _, g := range f.groups {
		for i, s := range g.seats {
			if g.Err == nil {
				s.result = g.Results[i]
			}
			close(s.landed)
		}
	}
}

func (f *flight[K, J, R]) send() {
	defer func() {
		if p := recover(); p != nil { // this may be a goroutine of ours, where nobody else could
			for _, g := range f.groups {
				g.Err = fmt.Errorf("the store's client panicked: %v", p)
			}
		}
	}()
	f.q.Send(f.ctx, f.groups)
}

// giveUp notes that one job's answer is no longer awaited. After the last, the flight is
// abandoned, so that a dead connection does not hold up other jobs.
func (f *flight[K, J, R]) giveUp() {
	f.q.mu.Lock()
	defer f.q.mu.Unlock()
	f.awaited--
	if f.awaited > 0 || f.over {
		return
	}
	f.cancel() // also stops the client from sending it again
	if f.q.abandoned < maxAbandoned {
		f.q.abandoned++
		f.makeWay()
	}
}

// makeWay gives f's place and its keys to the next flights. q.mu is held.
func (f *flight[K, J, R]) makeWay() {
	q := f.q
	f.over = true
	q.flying--
	for _, g := range f.groups {
		if waiting := q.latest[g.Key]; waiting != g {
			q.ready = append(q.ready, waiting)
		} else {
			delete(q.latest, g.Key)
		}
	}
	q.depart(context.Background())
}
