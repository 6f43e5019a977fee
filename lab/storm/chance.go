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
	forRepeatedBackoff
)

// draw returns a number in [0, 1), which is the same whenever the arguments are.
// Attempt 0 stands for the call as a whole.
func (id callID) draw(p purpose, attempt int) float64 {
	return rand.New(rand.NewPCG(uint64(id), uint64(attempt)<<8|uint64(p))).Float64()
}

// A jitter gives one call its backoffs. The first draw for each attempt is the same under
// every contender. One that asks again gets a new number, as it would from real jitter.
type jitter struct {
	call          callID
	latestAttempt int
	repeats       int
}

func (j *jitter) draw(attempt int) float64 {
	if attempt > j.latestAttempt {
		j.latestAttempt = attempt
		return j.call.draw(forBackoff, attempt)
	}
	j.repeats++
	return j.call.draw(forRepeatedBackoff, j.repeats)
}

// A failure is an attempt's error. It carries the call's jitter to the backoff.
type failure struct {
	error
	jitter *jitter
}

func (f *failure) Unwrap() error { return f.error }
