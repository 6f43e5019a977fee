package storm

import (
	"fmt"
	"testing"

	"github.com/retryquota/retryquota/retry"
)

func (s Scenario) withMaxInFlight(n int) Scenario {
	return s.withOption(func(o *retry.StandardOptions) { o.MaxInFlight = n })
}

// MaxInFlight stands in for a pool of workers, so it must ride out a restart as well as one does.
func TestHoldingUnderMaxInFlight(t *testing.T) {
	restart := Fault(healthy).Then(sec, down().quickFailures().For(1500*ms))
	losesFew := func(t *trial) { t.atMost(Lost, t.run(Ours()).Mean(Lost), 2) } // a few calls can spend their attempts before they are held
	for _, limit := range []int{4, 16, 64} {
		try(t, fmt.Sprint("fan-out-", limit), fanOut(2000, restart).withLatency(200*ms).withMaxInFlight(limit), losesFew)
		try(t, fmt.Sprint("workers-", limit), batch(300, 2000, restart).withLatency(200*ms).withMaxInFlight(limit), losesFew)
	}
	hinted := Fault(healthy).Then(sec, askingToWait(5*sec).quickFailures().For(1500*ms))
	try(t, "hinted", fanOut(2000, hinted).withLatency(20*ms).withMaxInFlight(8), losesNone)
	try(t, "outage", stream(500, 10*sec, down()).withMaxInFlight(16), func(t *trial) { t.within(Requests, 1.07, AWS()) })
}
