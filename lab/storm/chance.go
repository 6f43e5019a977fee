package storm

import "math/rand/v2"

// A callID is a random number from which all of one call's luck follows. So it does not
// matter in which order goroutines run, and contenders can be compared call by call.
type callID uint64

// A purpose keeps the draws of one call apart.
type purpose uint64

const (
	forFault purpose = iota
	forLatency
	forBackoff
)

// draw returns a number in [0, 1), which is the same whenever the arguments are.
// Attempt 0 stands for the call as a whole.
func (id callID) draw(p purpose, attempt int) float64 {
	return rand.New(rand.NewPCG(uint64(id), uint64(attempt)<<8|uint64(p))).Float64()
}

// A failure is an attempt's error. It tells the backoff which call is waiting.
type failure struct {
	error
	call callID
}

func (f *failure) Unwrap() error { return f.error }
