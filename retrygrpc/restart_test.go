package retrygrpc_test

import (
	"context"
	"flag"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

var compare = flag.Bool("compare", false, "run restarts and sick replicas with other clients too, and log what each loses")

// restart sends 500 calls a second, not idempotent, while the server is stopped gracefully
// and started again. The calls go on for after. It returns how many were made and how many failed.
func restart(t *testing.T, downtime, after time.Duration, opts func() []grpc.DialOption) (calls, lost int) {
	synctest.Test(t, func(t *testing.T) { calls, lost = restartInBubble(t, downtime, after, opts()) })
	return calls, lost
}

func restartInBubble(t *testing.T, downtime, after time.Duration, opts []grpc.DialOption) (calls, lost int) {
	const before, gap = 300 * time.Millisecond, 2 * time.Millisecond
	s := handling(func(context.Context) error { return nil })
	var l atomic.Pointer[bufconn.Listener]
	l.Store(bufconn.Listen(1 << 16))
	first := serveOn(t, l.Load(), s)
	c := dial(t, "memory", append(opts, dialing(func(string) *bufconn.Listener { return l.Load() }))...)
	var wg sync.WaitGroup
	wg.Go(func() {
		time.Sleep(before)
		first.GracefulStop()
		time.Sleep(downtime)
		l.Store(bufconn.Listen(1 << 16))
		serveOn(t, l.Load(), s)
	})

	var failed atomic.Int64
	calls = int((before + downtime + after) / gap)
	began := time.Now()
	for i := range calls {
		time.Sleep(time.Until(began.Add(time.Duration(i) * gap)))
		wg.Go(func() {
			if _, err := c.UnaryCall(t.Context(), &pb.SimpleRequest{Payload: body(strconv.Itoa(i))}); err != nil {
				failed.Add(1)
			}
		})
	}
	wg.Wait()
	handled := s.requests()
	if distinct := len(slices.Compact(slices.Sorted(slices.Values(s.bodies)))); distinct != handled {
		t.Errorf("%d calls were handled twice", handled-distinct)
	}
	return calls, int(failed.Load())
}

func defaultDialOptions() []grpc.DialOption { return retrygrpc.DialOptions(retry.NewStandard()) }

// By default grpc-go dials again after exactly 1 s, so the longer restart just misses that.
func TestRestartIsRiddenOut(t *testing.T) {
	for _, downtime := range []time.Duration{time.Second, 1100 * time.Millisecond} {
		// Without retries, 500 or more are lost.
		if calls, lost := restart(t, downtime, time.Second, defaultDialOptions); lost > 0 {
			t.Errorf("away for %v: lost %d of %d calls", downtime, lost, calls)
		}
	}
	if *compare {
		compareRestarts(t)
	}
}

func compareRestarts(t *testing.T) {
	const threeAttempts = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.05s",
		"maxBackoff": "20s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`
	for _, downtime := range []time.Duration{time.Second, 1500 * time.Millisecond} {
		for name, opts := range map[string]func() []grpc.DialOption{
			"DialOptions": defaultDialOptions,
			"DialOptions, MaxHold 0": func() []grpc.DialOption {
				return retrygrpc.DialOptions(retry.NewStandard(func(o *retry.StandardOptions) { o.MaxHold = 0 }))
			},
			"the interceptors alone": func() []grpc.DialOption { return interceptors(retry.NewStandard()) },
			"grpc-go's retry policy": func() []grpc.DialOption { return []grpc.DialOption{grpc.WithDefaultServiceConfig(threeAttempts)} },
			"no retries":             func() []grpc.DialOption { return nil },
		} {
			calls, lost := restart(t, downtime, 3*time.Second, opts)
			t.Logf("away for %v, %s: lost %d of %d", downtime, name, lost, calls)
		}
	}
}
