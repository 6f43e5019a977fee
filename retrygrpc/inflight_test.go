package retrygrpc_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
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

// If a failed attempt freed its slot, every waiting call would run into the same fault.
func TestAFailedAttemptKeepsItsCallsSlot(t *testing.T) {
	for name, call := range map[string]caller{
		"unary":         client.unary,
		"server stream": client.serverStream,
		"two-way stream": func(c client, ctx context.Context, _ ...grpc.CallOption) error {
			_, err := c.FullDuplexCall(ctx)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				// An interceptor beneath notes whose each attempt is, and fails the first two.
				type callerKey struct{}
				var order string
				fails := func(ctx context.Context) bool {
					order += ctx.Value(callerKey{}).(string)
					return len(order) <= 2
				}
				opts := retrygrpc.DialOptions(retry.NewStandard(oneInFlight, func(o *retry.StandardOptions) {
					o.Backoff = retry.BackoffFunc(func(int, error) (time.Duration, error) { return time.Second, nil })
				}), func(o *retrygrpc.Options) { o.Idempotent = func(string) bool { return true } })
				opts = append(opts,
					grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
						if fails(ctx) {
							return errUnavailable
						}
						return invoker(ctx, method, req, reply, cc, opts...)
					}),
					grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
						if fails(ctx) {
							return nil, errUnavailable
						}
						return streamer(ctx, desc, cc, method, opts...)
					}))
				c := inMemory(t, failing(nil), opts...)

				var wg sync.WaitGroup
				for _, name := range []string{"a", "b"} {
					wg.Go(func() {
						if err := call(c, context.WithValue(t.Context(), callerKey{}, name)); err != nil {
							t.Error(err)
						}
					})
					synctest.Wait() // for the first call to be in its backoff
				}
				wg.Wait()
				if order != "aaab" {
					t.Errorf("the attempts were those of %q, want aaab", order)
				}
			})
		})
	}
}
