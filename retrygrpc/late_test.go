package retrygrpc_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// The headers race with AttemptTimeout. The retryer takes a success that loses for a timeout.
func TestLateAnswerIsNotAskedForAgain(t *testing.T) {
	t.Parallel()
	const timeout, workers, callsEach = 20 * time.Millisecond, 80, 50
	s := &service{handle: func(_ context.Context, n int, send func(string)) error {
		offset := rand.New(rand.NewPCG(1, uint64(n))).Int64N(int64(timeout / 5))
		time.Sleep(timeout*9/10 + time.Duration(offset))
		send("done")
		return nil
	}}
	c := dial(t, listen(t, s), quick(attemptTimeout(timeout), func(o *retry.StandardOptions) { o.RetryCost = 0 })...)
	var calls sync.WaitGroup
	for worker := range workers {
		calls.Go(func() {
			for i := range callsEach {
				id := strconv.Itoa(worker*callsEach + i)
				if stream, err := c.StreamingOutputCall(t.Context(), &request{Payload: body(id)}); err == nil {
					_, _ = drain(stream)
				}
			}
		})
	}
	calls.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	distinct := slices.Compact(slices.Sorted(slices.Values(s.bodies)))
	if repeats := len(s.bodies) - len(distinct); repeats > 0 || len(distinct) == 0 {
		t.Errorf("of %d requests, %d were sent again", len(distinct), repeats)
	}
}

func TestInterceptorsBeneathSeeTheAttemptsNumber(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		synctest.Test(t, func(t *testing.T) {
			var got []int
			unary := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				got = append(got, retry.Attempt(ctx))
				return next(ctx, method, req, reply, cc, opts...)
			}
			stream := func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				got = append(got, retry.Attempt(ctx))
				return next(ctx, desc, cc, method, opts...)
			}
			c := inMemory(t, failing(errUnavailable), append(quick(), grpc.WithChainUnaryInterceptor(unary), grpc.WithChainStreamInterceptor(stream))...)
			_ = call(c, t.Context(), retrygrpc.Repeatable())
			if want := []int{1, 2, 3}; !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		})
	})
}
