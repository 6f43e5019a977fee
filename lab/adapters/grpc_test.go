package adapters

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// A grpcServer plays a script behind a real gRPC server. A reply's err cannot cross the wire, so
// the server sends Unknown, and an interceptor beneath ours puts the err in its place.
type grpcServer struct {
	health.UnimplementedHealthServer
	script *server
	errs   chan error
}

func (g *grpcServer) Check(ctx context.Context, _ *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	r := g.script.serve(ctx)
	switch {
	case ctx.Err() != nil:
		return nil, status.FromContextError(ctx.Err()).Err()
	case r.err != nil:
		g.errs <- r.err
		return nil, status.Error(codes.Unknown, "")
	case r.refused:
		_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", "-1"))
	case r.hint > 0, r.status == http.StatusTooManyRequests:
		_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", fmt.Sprint(r.hint.Milliseconds())))
	}
	code, known := map[int]codes.Code{
		http.StatusOK: codes.OK, http.StatusBadRequest: codes.InvalidArgument, http.StatusNotFound: codes.NotFound,
		http.StatusTooManyRequests: codes.ResourceExhausted, http.StatusServiceUnavailable: codes.Unavailable,
	}[r.status]
	if !known {
		panic(fmt.Sprint("no gRPC code for status ", r.status))
	}
	return new(health.HealthCheckResponse), status.Error(code, "")
}

func (g *grpcServer) Watch(req *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	resp, err := g.Check(stream.Context(), req)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

func (g *grpcServer) restore(err error) error {
	if status.Code(err) == codes.Unknown {
		return <-g.errs
	}
	return err
}

type restoringStream struct {
	grpc.ClientStream
	server *grpcServer
}

func (s restoringStream) RecvMsg(m any) error { return s.server.restore(s.ClientStream.RecvMsg(m)) }

func grpcClient(t *testing.T, r *retry.Standard, s *server) health.HealthClient {
	g, listener, server := &grpcServer{script: s, errs: make(chan error, 1)}, bufconn.Listen(1<<16), grpc.NewServer(grpc.WaitForHandlers(true))
	health.RegisterHealthServer(server, g)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.GracefulStop)

	conn, err := grpc.NewClient("passthrough:///memory", append(retrygrpc.DialOptions(r),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
		grpc.WithDefaultCallOptions(retrygrpc.Repeatable()),
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return g.restore(invoker(ctx, method, req, reply, cc, opts...))
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := streamer(ctx, desc, cc, method, opts...)
			return restoringStream{stream, g}, err
		}),
	)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return health.NewHealthClient(conn)
}

func TestGRPCUnary(t *testing.T) {
	check(t, "gRPC", func(ctx context.Context, t *testing.T, r *retry.Standard, s *server) error {
		_, err := grpcClient(t, r, s).Check(ctx, new(health.HealthCheckRequest))
		return err
	})
}

func TestGRPCServerStream(t *testing.T) {
	check(t, "gRPC stream", func(ctx context.Context, t *testing.T, r *retry.Standard, s *server) error {
		stream, err := grpcClient(t, r, s).Watch(ctx, new(health.HealthCheckRequest))
		if err == nil {
			_, err = stream.Recv()
		}
		return err
	})
}
