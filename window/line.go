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

	asking <-chan struct{} // the end of a round trip that its caller did not wait for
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
	if asking := p.asking; asking != nil { // it stays first until then, or the next would ask too
		p.asking = nil
		go func() { <-asking; p.leave() }()
		return
	}
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	wasFirst := p.line.waiters.First() == p.waiter
	p.line.waiters.Leave(p.waiter)
	if !wasFirst {
		return
	}
	// A refusal that has not run out holds for any cost that is no smaller. Otherwise waiters
	// who cannot wait that long would learn it one by one, in a round trip each. The
	// fallback's refusal is not handed on, or a run of callers who leave would never ask the store.
	next := p.line.waiters.First()
	inherits := next != nil && next.Value.cost >= p.waiter.Value.cost
	if !inherits || p.line.degraded || time.Until(p.line.roomAt) <= 0 {
		p.line.roomAt = time.Time{}
	}
	p.passOn()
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
func (p *place) gather(limit uint) (party []*waiter, cost uint) {
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	room := max(min(p.line.room, limit), p.waiter.Value.cost)
	for w := range p.line.waiters.All() {
		if w.Value.cost > room-cost {
			break
		}
		party, cost = append(party, w), cost+w.Value.cost
	}
	return party, cost
}

// settle applies the store's decision about a party. One that was refused is followed at
// once by a smaller one, unless it was the first waiter alone.
func (p *place) settle(party []*waiter, d Decision) {
	p.lines.mu.Lock()
	defer p.lines.mu.Unlock()
	p.line.room, p.line.roomAt = d.Remaining, time.Time{}
	switch {
	case d.Allowed:
		for _, w := range party {
			w.Value.admitted = true
			p.line.waiters.Serve(w)
		}
		p.passOn()
	case len(party) == 1:
		p.line.refuseFirst(d)
	}
}
