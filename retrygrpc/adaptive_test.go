package retrygrpc_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// limited is a service that takes one call in each interval, with a burst of 10, and pushes back the rest.
func limited(interval time.Duration) *service {
	var mu sync.Mutex
	var fullAt time.Time
	return handling(func(ctx context.Context) error {
		time.Sleep(10 * time.Millisecond)
		mu.Lock()
		defer mu.Unlock()
		backlog := max(time.Until(fullAt), 0)
		if backlog >= 10*interval {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "0"))
			return status.Error(codes.ResourceExhausted, "slow down")
		}
		fullAt = time.Now().Add(backlog + interval)
		return nil
	})
}

// batch has each of the workers make that many calls, and returns how many fail.
func batch(t *testing.T, c client, call caller, workers, each int, opts ...grpc.CallOption) int64 {
	var lost atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for range each {
				if call(c, t.Context(), opts...) != nil {
					lost.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return lost.Load()
}

func TestAdaptiveFindsTheLimit(t *testing.T) {
	const workers, each, interval = 50, 10, 50 * time.Millisecond
	bothKinds(t, func(t *testing.T, call caller) {
		for _, adaptive := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = adaptive })
				c, began := inMemory(t, limited(interval), retrygrpc.DialOptions(r)...), time.Now()
				lost := batch(t, c, call, workers, each)
				took, ideal := time.Since(began), workers*each*interval
				t.Logf("Adaptive %v: lost %d in %v", adaptive, lost, took)
				if adaptive != (lost == 0) || took > 2*ideal {
					t.Errorf("want no call lost only with Adaptive, and at most twice %v", ideal)
				}
			})
		}
	})
}

func TestAdaptiveHearsPushbacksThroughAProxy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })
		c := proxyTo(t, limited(50*time.Millisecond), time.Minute, retrygrpc.DialOptions(r)...)
		if lost := batch(t, c, client.unary, 50, 6, retrygrpc.Repeatable()); lost > 0 {
			t.Errorf("%d calls are lost", lost)
		}
	})
}

func TestACallThatNeverGetsItsTurnIsUnavailable(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		synctest.Test(t, func(t *testing.T) {
			r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive, o.MaxHint = true, time.Second })
			c := inMemory(t, limited(time.Hour), retrygrpc.DialOptions(r)...)
			var unsent atomic.Int64
			var wg sync.WaitGroup
			for range 200 {
				wg.Go(func() {
					err := call(c, t.Context())
					var stop *retry.Error
					if errors.As(err, &stop) && stop.Attempts == 0 {
						unsent.Add(1)
						if status.Code(err) != codes.Unavailable {
							t.Errorf("%v has the code %v", err, status.Code(err))
						}
					}
				})
				time.Sleep(20 * time.Millisecond)
			}
			wg.Wait()
			if unsent.Load() == 0 {
				t.Error("every call had a turn")
			}
		})
	})
}
