package conns

import "time"

const (
	perSecond, burst = 5, 20

	// http2Cost is high because every request that arrives during the new handshake dials too.
	http2Cost = 5

	// A recovery outweighs many successes, so that failures which come at random
	// earn nothing once they are common enough to retire connections often.
	recoveryWeight, leastEvidence = 20, -100
)

// A budget limits retirements, so that an outage of every replica brings no storm of handshakes.
// The zero value is full.
type budget struct {
	spent float64 // of the burst, as of at
	at    time.Time

	// evidence is positive while some connections work and those that fail keep failing. Dialing
	// then helps, so it pays for retirements too: a large pool may have dozens to get through.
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

// noteSuccess is told of each answer that is no strike. recovered says that the one before it on its connection was.
func (b *budget) noteSuccess(recovered bool) {
	if recovered {
		b.evidence = max(b.evidence-recoveryWeight, leastEvidence)
	} else {
		b.evidence = min(b.evidence+1, burst)
	}
}
