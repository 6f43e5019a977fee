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

// depart returns a flight for the caller to fly, or nil if none is due. q.mu is held.
func (q *Queue[K, J, R]) depart(parent context.Context) *flight[K, J, R] {
	for len(q.ready) > 0 && q.flying < q.MaxFlights && (q.flying == 0 || len(q.ready) >= q.MaxKeys) {
		f := &flight[K, J, R]{q: q, departed: time.Now()}
		for len(q.ready) > 0 && len(f.groups) < q.MaxKeys {
			g := q.ready[0]
			q.ready[0], q.ready = nil, q.ready[1:]
			f.board(g)
		}
		if len(f.groups) > 0 {
			f.ctx, f.cancel = context.WithCancel(parent)
			q.flying++
			return f
		}
	}
	return nil
}

// board adds g to f, without the jobs whose callers have left: a call that failed must
// not be counted afterwards. In a backlog, it also leaves behind those whose deadline will
// pass during the trip. Otherwise every place would go to a job that is about to expire.
func (f *flight[K, J, R]) board(g *Group[K, J, R]) {
	q := f.q
	backlog, landing := len(q.ready) >= q.MaxKeys, f.departed.Add(q.tripTime+q.tripTime/4)
	g.Jobs = make([]J, 0, len(g.seats))
	for _, s := range g.seats {
		doomed := backlog && !s.deadline.IsZero() && s.deadline.Before(landing)
		if !s.gone && !doomed {
			s.sent, s.place, g.Jobs = true, len(g.Jobs), append(g.Jobs, s.job)
		}
	}
	if len(g.Jobs) == 0 {
		delete(q.latest, g.Key)
		return
	}
	g.flight, f.groups = f, append(f.groups, g)
	f.awaited += len(g.Jobs)
}

// flyAll flies f, and then each flight that takes its place.
func (f *flight[K, J, R]) flyAll() {
	for f != nil {
		f = f.fly(f.ctx)
	}
}

// fly sends f and lands it. It returns the flight that takes its place, or nil.
func (f *flight[K, J, R]) fly(ctx context.Context) (next *flight[K, J, R]) {
	f.send(ctx)
	f.cancel()
	answered := slices.ContainsFunc(f.groups, func(g *Group[K, J, R]) bool { return g.Err == nil })

	q := f.q
	q.mu.Lock()
	if answered {
		q.tripTime = time.Since(f.departed)
	}
	if f.over {
		q.abandoned--
	} else {
		next = f.makeWay()
	}
	q.mu.Unlock()

	for _, g := range f.groups {
		close(g.landed)
	}
	return next
}

func (f *flight[K, J, R]) send(ctx context.Context) {
	defer func() {
		if p := recover(); p != nil { // this may be a goroutine of ours, where nobody else could
			for _, g := range f.groups {
				g.Err = fmt.Errorf("the store's client panicked: %v", p)
			}
		}
	}()
	f.q.Send(ctx, f.groups)
}

// giveUp notes that one job's answer is no longer awaited. After the last, the flight is
// abandoned, so that a dead connection does not hold up other jobs.
func (f *flight[K, J, R]) giveUp() {
	q := f.q
	q.mu.Lock()
	defer q.mu.Unlock()
	f.awaited--
	if f.awaited > 0 || f.over {
		return
	}
	f.cancel() // also stops the client from sending it again
	if q.abandoned < maxAbandoned {
		q.abandoned++
		if next := f.makeWay(); next != nil {
			go next.flyAll()
		}
	}
}

// makeWay frees f's place and its keys. It returns one of the flights that depart as a
// result, or nil, and starts any others. q.mu is held.
func (f *flight[K, J, R]) makeWay() *flight[K, J, R] {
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
	next := q.depart(context.Background())
	for other := q.depart(context.Background()); other != nil; other = q.depart(context.Background()) {
		go other.flyAll()
	}
	return next
}
