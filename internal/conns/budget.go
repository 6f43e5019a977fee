package conns

import "time"

const (
	perSecond, burst = 5, 20

	// http2Cost is high because every request that arrives during the new handshake dials too.
	http2Cost = 5
)

// A budget limits retirements, so that an outage of every replica brings no storm of handshakes.
// The zero value is full.
type budget struct {
	spent float64 // of the burst, as of at
	at    time.Time
}

// pay reports whether there is room for one more retirement, and if so takes it.
func (b *budget) pay(now time.Time, http2 bool) bool {
	cost := 1.0
	if http2 {
		cost = http2Cost
	}
	b.spent, b.at = max(0, b.spent-perSecond*now.Sub(b.at).Seconds()), now
	if b.spent+cost > burst {
		return false
	}
	b.spent += cost
	return true
}

// earn gives one retirement back, when a new connection has shown that dialing helps.
func (b *budget) earn() { b.spent = max(0, b.spent-1) }
