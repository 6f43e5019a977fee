package redisstore_test

import (
	"context"
	"errors"
	"flag"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/stores/redisstore"
)

var processes = flag.Int("processes", 300, "how many short-lived processes start around a restart")

// inRestart has processes start evenly over 3 s, in the middle of which their dependency restarts
// for 1.5 s. Each makes five calls through a new retryer on default options, and exits. Without
// quotaOptions, each has a quota of its own.
func inRestart(t *testing.T, client *redis.Client, name string, quotaOptions func(*redisstore.QuotaOptions)) (lost int64) {
	const length, calls = 3 * time.Second, 5
	var (
		wg               sync.WaitGroup
		failed, requests atomic.Int64
	)
	start := time.Now()
	op := func(context.Context) error {
		if at := time.Since(start); at < length/4 || at >= length*3/4 {
			return nil
		}
		requests.Add(1)
		return retry.Mark(errors.New("restarting"), retry.Transient)
	}
	process := func() {
		r := retry.NewStandard()
		if quotaOptions != nil {
			quota := redisstore.NewQuota(client, name, patient, quotaOptions)
			defer quota.Close()
			r = retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quota })
		}
		for range calls {
			if err := retry.Run(t.Context(), r, op); err != nil {
				failed.Add(1)
			}
		}
	}
	for i := range *processes {
		time.Sleep(time.Until(start.Add(time.Duration(i) * length / time.Duration(*processes))))
		wg.Go(process)
	}
	wg.Wait()
	t.Logf("%s: %d of %d calls lost, %d requests during the restart", name, failed.Load(), calls**processes, requests.Load())
	return failed.Load()
}

// The figures in docs/fleet.md are from this, with -processes 1000.
func TestFleetRidesOutARestart(t *testing.T) {
	t.Parallel()
	client := connect(t, testserver.Redis(t, "redis-server").Addr)
	var (
		wg                   sync.WaitGroup
		own, shared, waiting int64
	)
	wg.Go(func() { own = inRestart(t, client, "own quotas", nil) })
	wg.Go(func() { shared = inRestart(t, client, "fleet quota", func(*redisstore.QuotaOptions) {}) })
	wg.Go(func() {
		waiting = inRestart(t, client, "fleet quota with MaxWait", func(o *redisstore.QuotaOptions) { o.MaxWait = 2 * time.Second })
	})
	wg.Wait()
	if waiting >= min(own, shared) {
		t.Error("MaxWait saved no calls")
	}
}
