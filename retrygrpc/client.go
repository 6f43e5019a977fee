package retrygrpc

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/protobuf/proto"

	"github.com/retryquota/retryquota/retry"
)

// DialOptions returns both client interceptors, and two settings that go with them.
//
// One is a reconnect backoff that lets r ride out a server's restart. By default grpc-go dials
// a lost server again after 1 s and then after about 2.6 s, and fails every call in between,
// which is longer than r holds a retry. Here it waits 100 ms plus about a fifth of the time
// that the server has been away, up to 2 min. A later grpc.WithConnectParams overrides that.
//
// The other is grpc.WithDisableRetry, so that a retry policy in the service config does not
// multiply r's attempts; add it yourself if you install the interceptors by hand. grpc-go still
// resends a call that it knows the server has not seen.
func DialOptions(r *retry.Standard, optFns ...func(*Options)) []grpc.DialOption {
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.Multiplier = 100*time.Millisecond, 1.2
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(UnaryClientInterceptor(r, optFns...)),
		grpc.WithChainStreamInterceptor(StreamClientInterceptor(r, optFns...)),
		// 20 s is grpc-go's default. Left at zero, a dial would get no longer than the backoff.
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 20 * time.Second}),
		grpc.WithDisableRetry(),
	}
}

// UnaryClientInterceptor retries unary calls under r, which must not be nil. AttemptTimeout
// reaches the server as each attempt's deadline. Interceptors that are chained after this
// one run for each attempt.
func UnaryClientInterceptor(r *retry.Standard, optFns ...func(*Options)) grpc.UnaryClientInterceptor {
	c := newClient(r, optFns)
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		var rpc rpc
		rpc.begin(ctx, c, method, false, opts)
		defer rpc.call.Abandon() // after a panic
		var last *report
		for rpc.wait() {
			if last != nil {
				reset(reply)
			}
			last = new(report)
			attemptCtx := rpc.call.Context()
			err := invoker(rpc.numbered(attemptCtx), method, req, reply, cc, rpc.attemptOptions(last, last.finish)...)
			if !rpc.decide(attemptCtx, last, err) {
				break
			}
		}
		rpc.copyOut(last)
		rpc.notify(rpc.err)
		return rpc.err
	}
}

// StreamClientInterceptor retries streams under r, which must not be nil.
//
// A server stream is retried until Recv or Header sees the server's headers, which come no
// later than its first message. It is then a success for the quota, and any error that follows
// reaches the caller. AttemptTimeout limits the opening, and then that wait for the headers.
// Of client and two-way streams, only the opening is retried and limited. One that opens at
// the first attempt is a success for the quota only once its headers are seen.
//
// A stream counts towards MaxInFlight only until it is open. As with grpc-go alone, read it
// until it returns an error, or cancel its context.
func StreamClientInterceptor(r *retry.Standard, optFns ...func(*Options)) grpc.StreamClientInterceptor {
	c := newClient(r, optFns)
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		s := &stream{desc: desc, cc: cc, streamer: streamer, lock: make(chan struct{}, 1)}
		s.ctx, s.cancel = context.WithCancel(ctx)
		s.rpc.begin(s.ctx, c, method, true, opts)
		if err := s.guarded(func() error { return s.withLock(s.open) }); err != nil {
			return nil, err
		}
		return s, nil
	}
}

// A client is what all calls through one interceptor share.
type client struct {
	retryer    *retry.Standard
	idempotent func(fullMethod string) bool
}

func newClient(r *retry.Standard, optFns []func(*Options)) *client {
	if r == nil {
		panic("retrygrpc: the retryer is nil")
	}
	o := Options{Idempotent: declaredIdempotent}
	for _, fn := range optFns {
		fn(&o)
	}
	if o.Idempotent == nil {
		o.Idempotent = declaredIdempotent
	}
	return &client{retryer: r, idempotent: o.Idempotent}
}

// reset clears what a failed attempt has left in a reply. Some codecs would add to it.
func reset(reply any) {
	if m, ok := reply.(proto.Message); ok && m.ProtoReflect().IsValid() {
		proto.Reset(m)
	}
}
