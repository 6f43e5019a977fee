package storm

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/retryquota/retryquota/retry"
)

func (s Scenario) withMaxInFlight(n int) Scenario {
	return s.withOption(func(o *retry.StandardOptions) { o.MaxInFlight = n })
}

// limitedTo is [Ours] with a MaxInFlight of n.
func limitedTo(n int) Contender {
	return oursWith("MaxInFlight", func(o *retry.StandardOptions) { o.MaxInFlight = n })
}

// semaphoreOf is what users write without MaxInFlight: a semaphore of n around each call of [Ours].
func semaphoreOf(n int) Contender {
	return Contender{"a semaphore", func(s Scenario) retryFunc {
		slots, call := semaphore.NewWeighted(int64(n)), Ours().new(s)
		return func(ctx context.Context, attempt func(context.Context) error) error {
			if err := slots.Acquire(ctx, 1); err != nil {
				return err
			}
			defer slots.Release(1)
			return call(ctx, attempt)
		}
	}}
}

// If a failed attempt freed its slot, the whole line would run into each of these faults.
func TestMaxInFlightLosesNoMoreThanASemaphore(t *testing.T) {
	spell := func(fault Fault, length time.Duration) Fault {
		const start = 200 * ms
		return Fault(healthy).Then(start, fault.quickFailures().For(start+length))
	}
	for name, fault := range map[string]Fault{
		"a rate limit of 50/s":             Limit(ErrThrottled, 50),
		"503s for 5 s, with a hint of 5 s": spell(askingToWait(5*sec), 5*sec),
		"throttles for 3 s":                spell(Fail(ErrThrottled, 1), 3*sec),
		"a restart of 2.3 s":               spell(down(), 2300*ms),
	} {
		try(t, name, fanOut(1000, fault), func(t *trial) {
			t.seeds = 5
			ours, theirs := t.run(limitedTo(10)).Mean(Lost), t.run(semaphoreOf(10)).Mean(Lost)
			t.note("%s %.4g (a semaphore %.4g)", Lost.Name, ours, theirs)
			t.atMost(Lost, ours, 1.1*theirs+3)
		})
	}
}

// The calls that wait for a slot when throttles begin have had no turn. They must not all be sent unpaced.
func TestAdaptivePacesTheLineForSlots(t *testing.T) {
	s := fanOut(1000, Limit(ErrThrottled, 50))
	s.Ideal = 20 * sec
	for _, slots := range []int{3, 10, 50} {
		try(t, fmt.Sprint(slots, " slots"), s.withMaxInFlight(slots), func(t *trial) { t.keepsToLimit(1.2) })
	}
}

// readyAfter answers "not yet" until d after a call's first request.
func readyAfter(d time.Duration, notYet error) Fault {
	return func() server {
		asked := map[callID]time.Duration{}
		return failIf(notYet, func(r request) bool {
			if r.attempt == 1 {
				asked[r.call] = r.now
			}
			return r.now-asked[r.call] < d
		})()
	}
}

// A poller waits for far longer than it sends. If it kept its slot meanwhile, the others would time out in line.
func TestPollersDoNotStarveUnderMaxInFlight(t *testing.T) {
	notYet := retry.Mark(errors.New("not yet"), retry.Conflict)
	s := fanOut(100, readyAfter(5*sec, notYet)).withAttempts(30).withBackoff(sec).withDeadline(10 * sec)
	try(t, "100 pollers, 4 slots", s, func(t *trial) {
		r := t.run(limitedTo(4))
		t.note("lost %.3g; done after %.3g s", r.Mean(Lost), r.Mean(AllDone))
		t.atMost(Lost, r.Mean(Lost), 0)
		t.atMost(AllDone, r.Mean(AllDone), 6)
	})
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
