package budget

import (
	"math"
	"math/big"
	"time"

	"github.com/retryquota/retryquota/internal/refill"
)

// The rates whose fractions fit in 64 bits.
const (
	minPerSecond = 1e-9
	maxPerSecond = 1e18
)

// dripAt returns the simple fraction that perSecond stands for, over nanoseconds.
// The float 1.0/3 is a little under a third, and taken at its word would make a
// caller wait 3 s and 1 ns.
func dripAt(perSecond float64) refill.Drip {
	// The terms of the continued fraction give ever closer fractions tokens/seconds.
	// Stop at the first that rounds to perSecond, or the last that fits.
	var (
		rest              = new(big.Rat).SetFloat64(perSecond)
		tokens, seconds   = big.NewInt(1), big.NewInt(0)
		tokens0, seconds0 = big.NewInt(0), big.NewInt(1)
		maxSeconds        = new(big.Int).SetUint64(math.MaxUint64 / uint64(time.Second))
		drip              refill.Drip
	)
	for {
		term := new(big.Int).Quo(rest.Num(), rest.Denom())
		tokens, tokens0 = tokens0.Add(tokens0, new(big.Int).Mul(term, tokens)), tokens
		seconds, seconds0 = seconds0.Add(seconds0, new(big.Int).Mul(term, seconds)), seconds
		if seconds.Cmp(maxSeconds) > 0 {
			return drip
		}
		drip = refill.Drip{Amount: tokens.Uint64(), Interval: seconds.Uint64() * uint64(time.Second)}
		if rate, _ := new(big.Rat).SetFrac(tokens, seconds).Float64(); rate == perSecond {
			return drip
		}
		rest.Inv(rest.Sub(rest, new(big.Rat).SetInt(term)))
	}
}
