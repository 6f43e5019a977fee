package conns

import (
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// maxGates bounds the memory of a client that sees many hosts fail. All gates are forgotten at that number.
const maxGates = 512

// Gates holds a gate for each host that has failed over HTTP/2 lately. All requests through one base
// should share it, whatever their Trackers, since they share the connections. It is safe for concurrent
// use, and the zero value is ready. A nil *Gates has no gates.
type Gates struct {
	inUse atomic.Bool // byHost is not empty; changed under mu

	mu     sync.Mutex
	byHost map[string]*hostGate
}

type hostGate struct {
	gate
	failedAt time.Time // guarded by the mu of Gates
}

// noteFailure gives host a gate, or prolongs the one that it has. The gate is so in place before
// the retirement, and knows which requests are on their way to the connection.
func (g *Gates) noteFailure(host string) {
	if g == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	h := g.byHost[host]
	if h == nil {
		if g.byHost == nil || len(g.byHost) >= maxGates {
			g.byHost = make(map[string]*hostGate)
		}
		h = new(hostGate)
		g.byHost[strings.Clone(host)] = h // the clone lets the URL be freed
		g.inUse.Store(true)
	}
	h.failedAt = time.Now()
}

// passageTo returns a new passage through host's gate, or nil if host has none.
func (g *Gates) passageTo(host string) *passage {
	if g == nil || !g.inUse.Load() {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	h := g.byHost[host]
	if h == nil {
		return nil
	}
	if time.Since(h.failedAt) > forgetAfter {
		delete(g.byHost, host)
		g.inUse.Store(len(g.byHost) > 0)
		return nil
	}
	return &passage{gate: &h.gate}
}
