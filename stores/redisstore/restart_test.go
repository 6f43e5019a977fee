package redisstore_test

import (
	"context"
	"errors"
	"flag"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/redisstore"
)

var processes = flag.Int("processes", 150, "how many short-lived processes start around a restart or in an outage")

const callsPerProcess = 5

// A fleetResult is what became of a fleet's calls.
type fleetResult struct {
	lost     int64
	requests int64 // while the dependency was down
}

// runFleet has processes start evenly over 3 s, with their dependency down between two times. Each
// makes its calls through a new retryer on default options, and exits. Without quotaOptions, each
// has a quota of its own. The fleet's quota is on a real server, and the clock is fake.
func runFleet(t *testing.T, downFrom, downUntil time.Duration, quotaOptions func(*redisstore.QuotaOptions)) fleetResult {
	addr := testserver.Redis(t, "redis-server").Addr
	var lost, requests atomic.Int64
	storecheck.InFakeTime(t, func(t *testing.T) {
		client, start := fakeClient(t, new(storecheck.FakeLink).Dial, addr), time.Now()
		op := func(context.Context) error {
			if at := time.Since(start); at < downFrom || at >= downUntil {
				return nil
			}
			requests.Add(1)
			return retry.Mark(errors.New("down"), retry.Transient)
		}
		process := func() {
			r := retry.NewStandard()
			if quotaOptions != nil {
				quota, _ := newQuota(t, client, "orders", quotaOptions)
				defer quota.Close()
				r = retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quota })
			}
			for range callsPerProcess {
				if err := retry.Run(t.Context(), r, op); err != nil {
					lost.Add(1)
				}
			}
		}
		var wg sync.WaitGroup
		for range *processes {
			wg.Go(process)
			time.Sleep(3 * time.Second / time.Duration(*processes))
		}
		wg.Wait()
	})
	return fleetResult{lost.Load(), requests.Load()}
}

// The figures in docs/fleet.md are from this, with -processes 1000.
func TestFleetRidesOutARestartAndSparesAnOutage(t *testing.T) {
	t.Parallel()
	// A span is a range of numbers for each call, with both ends included.
	type span struct{ low, high float64 }
	for _, tt := range []struct {
		name             string
		quotaOptions     func(*redisstore.QuotaOptions)
		lostInRestart    span
		requestsInOutage span
	}{
		{"own quotas", nil, span{0, 0}, span{2.5, 3}},
		{"fleet quota", func(*redisstore.QuotaOptions) {}, span{0.1, 0.5}, span{1, 1.1}},
		{"fleet quota with MaxWait", func(o *redisstore.QuotaOptions) { o.MaxWait = 2 * time.Second }, span{0, 0.02}, span{1, 1.1}},
	} {
		restart := runFleet(t, 750*time.Millisecond, 2250*time.Millisecond, tt.quotaOptions)
		outage := runFleet(t, 0, time.Hour, tt.quotaOptions)
		calls := callsPerProcess * *processes
		t.Logf("%s, %d calls: a restart loses %d and gets %d requests; an outage gets %d requests",
			tt.name, calls, restart.lost, restart.requests, outage.requests)

		wantWithin := func(what string, count int64, want span) {
			if got := float64(count) / float64(calls); got < want.low || got > want.high {
				t.Errorf("%s: %.3f %s for each call, want %v to %v", tt.name, got, what, want.low, want.high)
			}
		}
		wantWithin("lost in a restart", restart.lost, tt.lostInRestart)
		wantWithin("requests in an outage", outage.requests, tt.requestsInOutage)
	}
}
