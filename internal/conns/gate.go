package conns

import (
	"context"
	"sync"
	"time"
)

const (
	// maxDrain is the longest that the request with Close waits for the requests ahead of it.
	// They take microseconds, unless they are dialing or a wrapper holds them up.
	maxDrain = 100 * time.Millisecond

	// A dial may hang. So the turn passes on after firstPatience in any case, and the patience doubles
	// each time. The queue ends after maxQueueTime. That allows five dials, which is http2Cost.
	firstPatience = 100 * time.Millisecond
	maxQueueTime  = 2 * time.Second
)

// A gate stands before one host, and orders the requests to it while its HTTP/2 connection is replaced.
// Without it, a retirement would do two kinds of harm. The closing connection would turn away the
// requests that had chosen it but had no stream yet, and some bodies cannot be sent again. And net/http
// would dial once for each request that arrived during the new handshake.
//
// A retirement goes through these steps, and only one is under way at a time:
//
//  1. The request with Close gets its connection, and closes the gate. Later requests queue.
//  2. It waits until the requests that are already past the gate have their streams.
//  3. It writes its headers, which takes the connection out of the pool, and passes the turn on.
//  4. The first request in the queue dials, and passes the turn on once it has a stream. So does each
//     of the others. All at once might be more than the new connection takes, and the rest would dial.
//  5. The gate opens when a request on the new connection has ended, and none is dialing. Those that
//     are still in the queue keep taking turns.
type gate struct {
	mu       sync.Mutex
	reserved bool          // a request with Close is on its way to a connection
	starting int           // requests that are past the gate, and have no stream yet
	drained  chan struct{} // if set, it is closed when starting falls to 0
	queue    *queue        // the latest retirement's; nil before the first
	waiting  int           // requests in this queue or an earlier one
}

// A queue is where requests wait during one retirement.
type queue struct {
	turn   chan struct{} // has a value while the turn is free
	endsAt time.Time

	// The gate's mu guards these.
	patience   time.Duration
	replaced   bool // a request has had the turn, got a stream on the new connection, and ended
	connecting int  // requests that have had the turn, and are waiting for a connection
}

// isClosed reports whether a request that arrives now must queue. The caller holds mu.
func (g *gate) isClosed() bool {
	q := g.queue
	if q == nil || !time.Now().Before(q.endsAt) {
		return false
	}
	return !q.replaced || q.connecting > 0
}

// await waits for the turn, the end of the queue or the end of ctx.
func (q *queue) await(ctx context.Context) (hasTurn bool, err error) {
	select {
	case <-q.turn:
		return true, nil
	case <-time.After(time.Until(q.endsAt)):
		return false, nil
	case <-ctx.Done():
		return false, context.Cause(ctx)
	}
}

func (q *queue) freeTurn() {
	select {
	case q.turn <- struct{}{}:
	default:
	}
}

// A passage is one request's way through a gate. The gate's mu guards it.
type passage struct {
	gate *gate

	reserved   bool        // it holds the gate's reservation
	closedGate bool        // it is the request with Close, and has done step 1
	starting   bool        // it counts in the gate's starting
	connecting bool        // it counts in its queue's connecting
	hasStream  bool        // it has written its headers
	queue      *queue      // the one in which it has had the turn, if any
	turnTimer  *time.Timer // passes the turn on if the request takes too long; nil once the request has done so
}

// reserve reports whether the request may carry Close, which it may unless another retirement
// is under way. A nil passage always may.
func (p *passage) reserve() bool {
	if p == nil {
		return true
	}
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	replacing := g.isClosed() || g.waiting > 0
	if g.reserved || replacing {
		return false
	}
	g.reserved, p.reserved = true, true
	return true
}

// unreserve undoes reserve. p may be nil.
func (p *passage) unreserve() {
	if p == nil {
		return
	}
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	p.finishStarting()
}

// enter returns nil when the request may be sent.
func (p *passage) enter(ctx context.Context) error {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.isClosed() {
		q := g.queue
		g.waiting++
		g.mu.Unlock()
		hasTurn, err := q.await(ctx)
		g.mu.Lock()
		g.waiting--
		if err != nil {
			return err
		}
		if hasTurn {
			p.takeTurn(q)
		}
	}
	p.starting = true
	g.starting++
	return nil
}

// closeGate does steps 1 and 2 for the request with Close. p may be nil.
func (p *passage) closeGate(ctx context.Context) {
	if p == nil {
		return
	}
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if !p.reserved { // the request has had a connection before
		return
	}
	p.finishStarting()
	q := &queue{turn: make(chan struct{}, 1), endsAt: time.Now().Add(maxQueueTime), patience: firstPatience}
	g.queue, p.closedGate = q, true
	if g.starting > 0 {
		drained := make(chan struct{})
		g.drained = drained
		g.mu.Unlock()
		select {
		case <-drained:
		case <-time.After(maxDrain):
		case <-ctx.Done():
		}
		g.mu.Lock()
	}
	p.takeTurn(q)
}

// askedForConn is told that net/http is looking for a connection for the request, and may dial.
func (p *passage) askedForConn() {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	if p.queue == nil || !p.starting {
		return
	}
	if !p.connecting {
		p.connecting = true
		p.queue.connecting++
	}
}

// gotStream is told that the request has written its headers.
func (p *passage) gotStream() {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	p.hasStream = true
	p.finishStarting()
	p.passTurn()
}

// leave is told that the base has returned. ctx is the request's.
func (p *passage) leave(ctx context.Context) {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	p.finishStarting()
	// net/http goes on with the dial of a request whose context has ended. The timer then passes the turn.
	if ctx.Err() == nil {
		p.passTurn()
	}
	usedNewConn := p.hasStream && !p.closedGate
	if usedNewConn && p.queue != nil {
		p.queue.replaced = true
	}
}

// finishStarting gives up what the request holds on its way to a stream. The caller holds the gate's mu.
func (p *passage) finishStarting() {
	g := p.gate
	if p.reserved {
		g.reserved, p.reserved = false, false
	}
	if p.connecting {
		p.connecting = false
		p.queue.connecting--
	}
	if !p.starting {
		return
	}
	p.starting = false
	g.starting--
	if g.starting == 0 && g.drained != nil {
		close(g.drained)
		g.drained = nil
	}
}

// takeTurn records that the request has q's turn. The caller holds the gate's mu.
func (p *passage) takeTurn(q *queue) {
	p.queue = q
	p.turnTimer = time.AfterFunc(q.patience, func() {
		p.gate.mu.Lock()
		defer p.gate.mu.Unlock()
		q.patience *= 2
		q.freeTurn()
	})
}

// passTurn lets the next request go, if this one has had the turn. It does so even if the timer
// has let one go already, since that one may be dialing too. The caller holds the gate's mu.
func (p *passage) passTurn() {
	if p.turnTimer != nil {
		p.turnTimer.Stop()
		p.turnTimer = nil
		p.queue.freeTurn()
	}
}
