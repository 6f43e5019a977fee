package storm

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// A client that keeps the server saturated, as far as its workers can, takes the ideal time.
func TestIdealTimes(t *testing.T) {
	for _, s := range Limits() {
		gap := max(s.Latency/time.Duration(s.Workers), s.Ideal/time.Duration(20*s.Calls))
		serve, rng := s.Fault(), rand.New(rand.NewPCG(1, 1))
		var now time.Duration
		for served := 0; served < s.Calls; now += gap {
			if _, err := serve(request{call: callID(rng.Uint64()), attempt: 1, now: now, latency: s.Latency}); err == nil {
				served++
			}
		}
		if math.Abs(now.Seconds()/s.Ideal.Seconds()-1) > 0.02 {
			t.Errorf("%s: took %v, but the ideal is %v", s.Name, now, s.Ideal)
		}
	}
}

// The SDK's adaptive mode paces its calls here, which its standard mode does not.
func TestSDKAdaptiveModePaces(t *testing.T) {
	try(t, "low-limit", find(Limits(), "low-limit"), func(t *trial) {
		paced, unpaced := t.run(AWSAdaptive()), t.run(AWS())
		t.note("%s %.0f (%s %.0f)", Lost.Name, paced.Mean(Lost), AWS().Name, unpaced.Mean(Lost))
		t.atMost(Lost, paced.Mean(Lost), unpaced.Mean(Lost)/10)
		t.atMost(Load, paced.Mean(Load), 1.2)
	})
}
