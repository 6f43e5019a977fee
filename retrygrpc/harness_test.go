package retrygrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

const pushbackKey = "grpc-retry-pushback-ms"

var (
	plaintext      = grpc.WithTransportCredentials(insecure.NewCredentials())
	errUnavailable = status.Error(codes.Unavailable, "try later")
)

type (
	request  = pb.StreamingOutputCallRequest
	response = pb.StreamingOutputCallResponse
)

// A service answers every kind of call with handle, which is given the request's number,
// from 1. On a stream, send sends a message.
type service struct {
	pb.UnimplementedTestServiceServer
	handle func(ctx context.Context, n int, send func(string)) error

	mu     sync.Mutex
	bodies []string
}

func (s *service) serve(ctx context.Context, payload *pb.Payload, send func(*response) error) error {
	s.mu.Lock()
	s.bodies = append(s.bodies, string(payload.GetBody()))
	n := len(s.bodies)
	s.mu.Unlock()
	return s.handle(ctx, n, func(text string) { _ = send(&response{Payload: body(text)}) })
}

func (s *service) requests() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.bodies)
}

func (s *service) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return new(pb.SimpleResponse), s.serve(ctx, req.GetPayload(), func(*response) error { return nil })
}

func (s *service) StreamingOutputCall(req *request, ss pb.TestService_StreamingOutputCallServer) error {
	return s.serve(ss.Context(), req.GetPayload(), ss.Send)
}

func (s *service) FullDuplexCall(ss pb.TestService_FullDuplexCallServer) error {
	return s.serve(ss.Context(), nil, ss.Send)
}

func (s *service) StreamingInputCall(ss pb.TestService_StreamingInputCallServer) error {
	return s.serve(ss.Context(), nil, func(*response) error { return ss.SendAndClose(new(pb.StreamingInputCallResponse)) })
}

// isUnary reports whether ctx is that of a unary call's handler.
func isUnary(ctx context.Context) bool {
	method, _ := grpc.Method(ctx)
	return method == pb.TestService_UnaryCall_FullMethodName
}

func body(text string) *pb.Payload { return &pb.Payload{Body: []byte(text)} }

// failing is a service that always returns err, with the given values of the pushback trailer.
func failing(err error, pushback ...string) *service {
	return &service{handle: func(ctx context.Context, _ int, _ func(string)) error {
		_ = grpc.SetTrailer(ctx, metadata.MD{pushbackKey: pushback})
		return err
	}}
}

func hang(ctx context.Context, _ int, _ func(string)) error {
	<-ctx.Done()
	return status.FromContextError(ctx.Err()).Err()
}

func withRetryInfo(code codes.Code, wait time.Duration) error {
	return must(status.New(code, "wait").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})).Err()
}

func serveOn(t *testing.T, l net.Listener, s *service, opts ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(opts...)
	pb.RegisterTestServiceServer(server, s)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return server
}

// listen serves s on loopback, and returns the address.
func listen(t *testing.T, s *service, opts ...grpc.ServerOption) string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	serveOn(t, l, s, opts...)
	return l.Addr().String()
}

// A client is a connection with the methods of the test service.
type client struct {
	pb.TestServiceClient
	conn *grpc.ClientConn
}

func dial(t *testing.T, addr string, opts ...grpc.DialOption) client {
	conn := must(grpc.NewClient("passthrough:///"+addr, append(opts, plaintext, grpc.WithNoProxy())...))
	t.Cleanup(func() { _ = conn.Close() })
	return client{pb.NewTestServiceClient(conn), conn}
}

// inMemory connects to s without a socket, as tests under synctest must.
func inMemory(t *testing.T, s *service, opts ...grpc.DialOption) client {
	return inMemoryWith(t, s, nil, opts...)
}

func inMemoryWith(t *testing.T, s *service, serverOpts []grpc.ServerOption, opts ...grpc.DialOption) client {
	l := bufconn.Listen(1 << 16)
	serveOn(t, l, s, serverOpts...)
	return dial(t, "memory", append(opts, dialing(func(string) *bufconn.Listener { return l }))...)
}

// dialing makes a client connect in memory, to the listener that pick returns for an address.
func dialing(pick func(addr string) *bufconn.Listener) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		return pick(addr).DialContext(ctx)
	})
}

// unreachable connects to nothing.
func unreachable(t *testing.T, opts ...grpc.DialOption) client {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	_ = l.Close()
	return dial(t, l.Addr().String(), opts...)
}

// quick returns the dial options for a retryer that hardly backs off.
func quick(optFns ...func(*retry.StandardOptions)) []grpc.DialOption {
	return retrygrpc.DialOptions(retry.NewStandard(func(o *retry.StandardOptions) {
		o.BaseDelay, o.ThrottleBaseDelay, o.MaxHold = time.Microsecond, time.Microsecond, 0
	}).With(optFns...))
}

func attemptTimeout(d time.Duration) func(*retry.StandardOptions) {
	return func(o *retry.StandardOptions) { o.AttemptTimeout = d }
}

// A caller makes one whole call.
type caller func(client, context.Context, ...grpc.CallOption) error

func (c client) unary(ctx context.Context, opts ...grpc.CallOption) error {
	_, err := c.UnaryCall(ctx, new(pb.SimpleRequest), opts...)
	return err
}

func (c client) serverStream(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := c.StreamingOutputCall(ctx, new(request), opts...)
	if err == nil {
		_, err = drain(stream)
	}
	return err
}

// bothKinds runs test for the two kinds of call whose answer can be retried.
func bothKinds(t *testing.T, test func(*testing.T, caller)) {
	t.Run("unary", func(t *testing.T) { test(t, client.unary) })
	t.Run("server stream", func(t *testing.T) { test(t, client.serverStream) })
}

// drain returns the rest of a stream's messages, joined, and its error other than io.EOF.
func drain(stream interface{ Recv() (*response, error) }) (text string, err error) {
	for {
		m, err := stream.Recv()
		if err == io.EOF { //nolint:errorlint // Callers compare it so.
			return text, nil
		} else if err != nil {
			return text, err
		}
		text += string(m.GetPayload().GetBody())
	}
}

// stopOf returns the *retry.Error in err, or a zero one.
func stopOf(err error) *retry.Error {
	stop := new(retry.Error)
	errors.As(err, &stop)
	return stop
}

func wantStop(t *testing.T, err error, code codes.Code, reason retry.Reason, attempts int) {
	t.Helper()
	type ending struct {
		code     codes.Code
		reason   retry.Reason
		attempts int
	}
	stop := stopOf(err)
	wantEqual(t, fmt.Sprint(err), ending{status.Code(err), stop.Reason, stop.Attempts}, ending{code, reason, attempts})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}
