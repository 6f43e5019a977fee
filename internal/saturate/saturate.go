// Package saturate is arithmetic that stops at the largest value instead of
// wrapping around.
package saturate

import (
	"math"
	"math/bits"
	"time"
)

// Add returns a+b.
func Add[T uint | uint64](a, b T) T {
	return a + min(b, ^a)
}

// Mul returns a*b.
func Mul(a, b uint64) uint64 {
	if hi, lo := bits.Mul64(a, b); hi == 0 {
		return lo
	}
	return math.MaxUint64
}

// Uint narrows n, which matters on 32-bit targets.
func Uint(n uint64) uint {
	return uint(min(n, math.MaxUint))
}

// Duration reads n as nanoseconds.
func Duration(n uint64) time.Duration {
	return time.Duration(min(n, math.MaxInt64))
}

// AddDuration returns a+b, neither of which may be negative.
func AddDuration(a, b time.Duration) time.Duration {
	return Duration(uint64(a) + uint64(b))
}
