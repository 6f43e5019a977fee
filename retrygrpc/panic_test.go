package retrygrpc_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// A trap panics when it is reached for the nth time at one step of an attempt.
type trap struct {
	step string
	n    int
}

func (tr *trap) reach(step string) {
	if step != tr.step {
		return
	}
	tr.n--
	if tr.n == 0 {
		panic(step)
	}
}

// interceptors returns the options that set the trap beneath those of this package.
func (tr *trap) interceptors() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			tr.reach("invoke")
			return invoker(ctx, method, req, reply, cc, opts...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			tr.reach("open")
			stream, err := streamer(ctx, desc, cc, method, opts...)
			return trappedStream{stream, tr}, err
		}),
	}
}

type trappedStream struct {
	grpc.ClientStream
	*trap
}

func (s trappedStream) SendMsg(m any) error { s.reach("send"); return s.ClientStream.SendMsg(m) }
func (s trappedStream) CloseSend() error    { s.reach("close"); return s.ClientStream.CloseSend() }
func (s trappedStream) RecvMsg(m any) error { s.reach("recv"); return s.ClientStream.RecvMsg(m) }

func (s trappedStream) Header() (metadata.MD, error) {
	s.reach("header")
	return s.ClientStream.Header()
}

func panicOf(f func()) (recovered any) {
	defer func() { recovered = recover() }()
	f()
	return nil
}

func TestPanicEndsTheCall(t *testing.T) {
	for step, call := range map[string]caller{
		"invoke": client.unary, "open": client.serverStream, "send": client.serverStream,
		"close": client.serverStream, "header": client.serverStream, "recv": client.serverStream,
	} {
		for attempt := 1; attempt <= 2; attempt++ {
			synctest.Test(t, func(t *testing.T) {
				quota, endings := ratelimit.NewTokenRateLimit(100), new(atomic.Int64)
				r := retry.NewStandard(oneInFlight, attemptTimeout(time.Hour), func(o *retry.StandardOptions) {
					o.RateLimiter = quota
					o.Observe = func(_ context.Context, e retry.Event) {
						if e.Outcome != retry.Retrying {
							endings.Add(1)
						}
					}
				})
				c := inMemory(t, failing(errUnavailable), append(retrygrpc.DialOptions(r), (&trap{step, attempt}).interceptors()...)...)
				recovered := panicOf(func() { _ = call(c, foreignContext{t.Context()}, retrygrpc.Repeatable()) })
				synctest.Wait()
				left := goroutinesIn("propagateCancel", "newClientStream", "retrygrpc.(*")
				where := fmt.Sprintf("%s of attempt %d: ", step, attempt)
				wantEqual[any](t, where+"the panic", recovered, step)
				wantEqual(t, where+"the balance", quota.Remaining(), 100)
				wantEqual(t, where+"endings", endings.Load(), 1)
				wantEqual(t, where+"goroutines left", left, 0)
				s := &service{handle: hang}
				wantOneSlot(t, inMemory(t, s, retrygrpc.DialOptions(r)...), s)
			})
		}
	}
}

// A slowContext delays whoever cancels a child of it, so that all others hear of that first.
type slowContext struct{ foreignContext }

func (slowContext) AfterFunc(func()) (stop func() bool) {
	return func() bool { time.Sleep(time.Second); return true }
}

func TestPanicIsNotTakenForACancellation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = ratelimit.NewTokenRateLimit(100) })
		c := inMemory(t, afterFailures(1, hang), append(retrygrpc.DialOptions(r), (&trap{"header", 2}).interceptors()...)...)
		recovered := panicOf(func() { _ = c.serverStream(slowContext{foreignContext{t.Context()}}, retrygrpc.Repeatable()) })
		if balance := r.Status().Balance; recovered == nil || balance != 100 {
			t.Errorf("recovered %v; balance %d", recovered, balance)
		}
	})
}
