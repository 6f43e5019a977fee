// Package refill turns elapsed time into tokens, exactly.
package refill

import (
	"math"
	"math/bits"
)

// A Drip yields Amount tokens, evenly, over each Interval. Both are at least 1.
// Time is in any unit, and results saturate.
type Drip struct {
	Amount, Interval uint64

	// partial is the fraction of the next token, in units of 1/Interval. Keeping it is
	// what lets a caller poll at any rate and lose nothing.
	partial uint64
}

// Advance returns the tokens that elapsed yields for a bucket with the given
// room. A full bucket saves nothing up, not even a part of a token.
func (d *Drip) Advance(elapsed, room uint64) uint64 {
	// The products are in units of 1/Interval of a token, and take 128 bits.
	hi, lo := bits.Mul64(elapsed, d.Amount)
	lo, carry := bits.Add64(lo, d.partial, 0)
	hi += carry
	roomHi, roomLo := bits.Mul64(room, d.Interval)
	if fills := hi > roomHi || hi == roomHi && lo >= roomLo; fills {
		d.partial = 0
		return room
	}
	var tokens uint64
	tokens, d.partial = bits.Div64(hi, lo, d.Interval)
	return tokens
}

// Until returns the least time in which Advance yields tokens. tokens must be at least 1.
func (d *Drip) Until(tokens uint64) uint64 {
	hi, lo := bits.Mul64(tokens, d.Interval)
	// Rounding up is (x-1)/Amount + 1.
	lo, borrow := bits.Sub64(lo, d.partial, 1)
	hi -= borrow
	if hi >= d.Amount {
		return math.MaxUint64
	}
	wait, _ := bits.Div64(hi, lo, d.Amount)
	return max(wait, wait+1) // wait+1, unless that overflows
}
