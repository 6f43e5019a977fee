package retrygrpc_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

func oneInFlight(o *retry.StandardOptions) { o.MaxInFlight = 1 }

// wantOneSlot checks that exactly one unary call at a time gets through to s, which must leave them hanging.
func wantOneSlot(t *testing.T, c client, s *service) {
	t.Helper()
	synctest.Wait()
	before := s.requests()
	holding, release := context.WithCancel(t.Context())
	defer release()
	go func() { _ = c.unary(holding, retrygrpc.WithOptions(attemptTimeout(0))) }()
	synctest.Wait()

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	wantStop(t, c.unary(ctx), codes.DeadlineExceeded, retry.Deadline, 0)
	if sent := s.requests() - before; sent != 1 {
		t.Errorf("%d calls were sent, want 1", sent)
	}
}

func TestOpenStreamHoldsNoSlot(t *testing.T) {
	read := func(ctx context.Context, c client) { _ = c.serverStream(ctx, retrygrpc.Repeatable()) }
	for name, row := range map[string]struct {
		failures int
		handle   func(context.Context, int, func(string)) error
		use      func(context.Context, client)
	}{
		"unread":                  {0, hang, func(ctx context.Context, c client) { must(c.StreamingOutputCall(ctx, new(request))) }},
		"waiting for its headers": {0, hang, read},
		"waiting, after a retry":  {1, hang, read},
		"acknowledged":            {1, acknowledging(hang), read},
		"two-way":                 {0, hang, func(ctx context.Context, c client) { must(c.FullDuplexCall(ctx)) }},
		"upload":                  {0, hang, func(ctx context.Context, c client) { must(c.StreamingInputCall(ctx)) }},
	} {
		t.Run(name, func(t *testing.T) {
			for _, limit := range []time.Duration{0, time.Hour} {
				synctest.Test(t, func(t *testing.T) {
					s := afterFailures(row.failures, row.handle)
					c := inMemory(t, s, retrygrpc.DialOptions(retry.NewStandard(oneInFlight, attemptTimeout(limit)))...)
					ctx, cancel := context.WithCancel(t.Context())
					go row.use(ctx, c)
					time.Sleep(time.Second)
					if s.requests() != row.failures+1 {
						t.Fatalf("the stream made %d requests", s.requests())
					}
					wantOneSlot(t, c, s)
					cancel() // which must not free the slot a second time
					wantOneSlot(t, c, s)
				})
			}
		})
	}
}
