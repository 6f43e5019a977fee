package conns

import "time"

const (
	// The budget is counted in handshakes.
	perSecond, burst = 5, 20

	// http2Cost is high because a slow handshake may bring several dials, and every request
	// to the host waits meanwhile; see gate.
	http2Cost = 5

	// A connection that recovers by itself shows that failures come at random, and that dialing does
	// not help. One recovery outweighs many successes, so that such failures earn no evidence.
	recoveryWeight, leastEvidence = 20, -100
)

// A budget limits retirements, so that an outage of every replica brings no storm of handshakes.
// The zero value is full.
type budget struct {
	spent float64 // of the burst, as of at
	at    time.Time

	// evidence is positive while some connections work and those that fail keep failing. Dialing
	// then helps, so evidence pays for HTTP/1 retirements too: a large pool may have dozens to get through.
	evidence int
}

// pay reports whether there is room for one more retirement, and if so takes it.
func (b *budget) pay(now time.Time, http2 bool) bool {
	cost := 1.0
	if http2 {
		cost = http2Cost
	} else if b.evidence > 0 {
		b.evidence--
		return true
	}
	b.spent, b.at = max(0, b.spent-perSecond*now.Sub(b.at).Seconds()), now
	if b.spent+cost > burst {
		return false
	}
	b.spent += cost
	return true
}

// noteSuccess is told of each answer that is no failure. recovered says that the previous
// answer on the same connection was a failure.
func (b *budget) noteSuccess(recovered bool) {
	if recovered {
		b.evidence = max(b.evidence-recoveryWeight, leastEvidence)
	} else {
		b.evidence = min(b.evidence+1, burst)
	}
}
