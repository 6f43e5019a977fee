package redisstore

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
)

// pollInterval is how often a line asks for tokens that other processes may have added.
const pollInterval = 100 * time.Millisecond

// A line is the calls that wait for a Quota's tokens, in order of arrival. While it has
// any, one goroutine asks for all who are likely to be paid, in one round trip.
type line struct {
	length  atomic.Int64
	changed chan struct{} // wakes that goroutine

	mu      sync.Mutex
	waiters list.List // of *waiter
	serving bool      // that goroutine is running
}

type waiter struct {
	cost   uint
	place  *list.Element
	answer chan grant // unbuffered, so that no grant goes to a caller who has left
	left   <-chan struct{}
}

// A grant is what GetToken returns.
type grant struct {
	release func() error
	err     error
}

// wait is GetToken for a caller who has to queue.
func (q *Quota) wait(ctx context.Context, cost uint) (func() error, error) {
	waiting, cancel := context.WithTimeout(ctx, q.maxWait)
	defer cancel()
	w := &waiter{cost: cost, answer: make(chan grant), left: waiting.Done()}
	if start := q.line.join(w); start {
		go q.serve()
	}
	select {
	case g := <-w.answer:
		return g.release, g.err
	case <-w.left:
	}
	q.line.remove(w)
	if q.line.length.Load() == 0 {
		q.line.signal()
	}
	if ctx.Err() != nil {
		return q.local.GetToken(ctx, cost) // for its error
	}
	return nil, ratelimit.QuotaExceededError{Available: q.Remaining(), Requested: cost}
}

// serve pays waiters until there are none.
func (q *Quota) serve() {
	for progress := false; ; {
		if !progress {
			select {
			case <-q.line.changed:
			case <-time.After(pollInterval):
			}
		}
		group := q.line.front(q.Remaining())
		if len(group) == 0 {
			return
		}
		progress = q.pay(group)
	}
}

// pay asks for the group's tokens, and reports whether any of its waiters has left the line.
func (q *Quota) pay(group []*waiter) (progress bool) {
	ctx, claims := context.Background(), make([]*claim, len(group))
	for i, w := range group {
		claims[i] = &claim{cost: w.cost}
	}
	q.ask(ctx, claims...)
	for i, w := range group {
		release, err := q.collect(ctx, claims[i])
		if isRefusal(err) && w.cost <= q.capacity() {
			continue
		}
		progress = true
		q.line.remove(w)
		select {
		case w.answer <- grant{release, err}:
		case <-w.left:
			if err == nil {
				_ = release()
			}
		}
	}
	return progress
}

// join adds w, and reports whether the line needs a goroutine to serve it.
func (l *line) join(w *waiter) (start bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	w.place = l.waiters.PushBack(w)
	l.length.Add(1)
	start, l.serving = !l.serving, true
	return start
}

// remove takes w out, if it is still in.
func (l *line) remove(w *waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiters.Remove(w.place)
	l.length.Store(int64(l.waiters.Len()))
}

// front returns the first waiter, and those behind it that tokens would pay for too.
// If it returns none, the serving goroutine must end.
func (l *line) front(tokens uint) (group []*waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for e := l.waiters.Front(); e != nil; e = e.Next() {
		w := e.Value.(*waiter)
		if w.cost > tokens && len(group) > 0 {
			break
		}
		group, tokens = append(group, w), tokens-min(w.cost, tokens)
	}
	l.serving = len(group) > 0
	return group
}

// signal has the serving goroutine, if there is one, look again at once.
func (l *line) signal() {
	select {
	case l.changed <- struct{}{}:
	default:
	}
}
