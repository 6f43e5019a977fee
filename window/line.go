package window

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/queue"
)

// lines holds the callers of Wait, in one line for each key that has any.
type lines struct {
	count atomic.Int64 // len(byKey), so that calls take no lock while nobody waits

	mu    sync.Mutex // guards each line too
	byKey map[string]*line
}

// A line is the waiters for one key. Only the first asks the store, for itself and for
// those behind it who are likely to fit.
type line struct {
	waiters queue.Queue[request]

	room uint // what was left at the latest decision

	// If the first waiter has been refused: when it can fit, and whether the fallback said so.
	roomAt   time.Time
	degraded bool
}

func (ln *line) refuseFirst(d Decision) {
	ln.roomAt, ln.degraded = time.Now().Add(d.RetryAfter), d.Degraded
}

// A request is one call of Wait.
type request struct {
	cost     uint
	admitted bool
}

type waiter = queue.Waiter[request]

// A place is one waiter in its line.
type place struct {
	lines  *lines
	key    string
	line   *line
	waiter *waiter

	// unfinishedAsk is set if the caller left while it asked the store for others. It is closed
	// when that round trip ends.
	unfinishedAsk <-chan struct{}
}

func (ls *lines) has(key string) bool {
	if ls.count.Load() == 0 {
		return false
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.byKey[key] != nil
}

// join adds a waiter for key. refusal is what the store has told it, or zero.
func (ls *lines) join(key string, cost uint, refusal Decision) *place {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ln := ls.byKey[key]
	if ln == nil {
		ln = new(line)
		if refusal != (Decision{}) {
			ln.refuseFirst(refusal)
		}
		if ls.byKey == nil {
			ls.byKey = map[string]*line{}
		}
		ls.byKey[key] = ln
		ls.count.Add(1)
	}
	return &place{lines: ls, key: key, line: ln, waiter: ln.waiters.Join(request{cost: cost})}
}

// leave takes the waiter out, if it has not been admitted.
func (p *place) leave() {
	if done := p.unfinishedAsk; done != nil {
		// The waiter stays first until the round trip ends, or the next one would ask too.
		p.unfinishedAsk = nil
		go func() {
			<-done
			p.leave()
		}()
		return
	}
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	wasFirst := p.line.waiters.First() == p.waiter
	p.line.waiters.Leave(p.waiter)
	if !wasFirst {
		return
	}
	if !p.refusalHoldsFor(p.line.waiters.First()) {
		p.line.roomAt = time.Time{}
	}
	p.passOn()
}

// refusalHoldsFor reports whether next, which may be nil, takes over the refusal of p, which has left.
// Otherwise waiters who cannot wait that long would learn it one by one, in a round trip each.
func (p *place) refusalHoldsFor(next *waiter) bool {
	switch {
	case next == nil || next.Value.cost < p.waiter.Value.cost:
		return false
	case p.line.degraded: // or a run of callers who leave would never ask whether the store is back
		return false
	}
	return time.Until(p.line.roomAt) > 0
}

// passOn wakes the new first waiter, or drops a line that is empty. The lock is held.
func (p *place) passOn() {
	if next := p.line.waiters.First(); next != nil {
		next.Wake()
		return
	}
	delete(p.lines.byKey, p.key)
	if p.lines.count.Add(-1) == 0 {
		p.lines.byKey = nil // a map keeps its memory when it is emptied
	}
}

// A view is what a waiter knows at one moment.
type view struct {
	admitted, first bool
	refused         bool          // the store has refused the first waiter
	degraded        bool          // that refusal was the fallback's
	untilRoom       time.Duration // for the first waiter, and so at least for the others
}

func (p *place) look() view {
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	return view{
		admitted:  p.waiter.Value.admitted,
		first:     p.line.waiters.First() == p.waiter,
		refused:   !p.line.roomAt.IsZero(),
		degraded:  p.line.degraded,
		untilRoom: max(time.Until(p.line.roomAt), 0),
	}
}

// gather returns the first waiter and those behind it who fit in the room that was last
// seen, with their total cost. Asking for each in turn would admit one in each round trip.
func (p *place) gather(limit uint) (group []*waiter, cost uint) {
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	room := max(min(p.line.room, limit), p.waiter.Value.cost)
	for w := range p.line.waiters.All() {
		if w.Value.cost > room-cost {
			break
		}
		group, cost = append(group, w), cost+w.Value.cost
	}
	return group, cost
}

// settle applies the store's decision about a group. If several were refused, the first waiter
// asks again at once for fewer. Only a refusal of the first waiter alone makes it wait.
func (p *place) settle(group []*waiter, d Decision) {
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	p.line.room, p.line.roomAt = d.Remaining, time.Time{}
	switch {
	case d.Allowed:
		for _, w := range group {
			w.Value.admitted = true
			p.line.waiters.Serve(w)
		}
		p.passOn()
	case len(group) == 1:
		p.line.refuseFirst(d)
	}
}
