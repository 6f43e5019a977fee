package peers

import (
	"context"
	"net"
	"testing"

	middleware "github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

func BenchmarkGRPC(b *testing.B) {
	invoker := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return nil }
	opts := []grpc.CallOption{grpc.StaticMethod()} // as every generated client passes
	over := func(intercept grpc.UnaryClientInterceptor) func(*testing.B) op {
		return func(*testing.B) op {
			return func(int) bool { return intercept(ctx, "/shop.v1.Shop/Get", nil, nil, nil, invoker, opts...) == nil }
		}
	}
	measure(b, "ours", over(retrygrpc.UnaryClientInterceptor(retry.NewStandard())))
	measure(b, "go-grpc-middleware", over(middleware.UnaryClientInterceptor(middleware.WithMax(3))))
}

// BenchmarkGRPCParts times the two things that the unary interceptor cannot do without: the
// retryer's own steps, and the options through which grpc-go reports on an attempt.
func BenchmarkGRPCParts(b *testing.B) {
	b.Run("serial/retryer", func(b *testing.B) {
		r := retry.NewStandard()
		run(b, 1, repeat(func(int) bool {
			call := r.Begin(ctx)
			err := call.Wait()
			again, _ := call.Decide(err, retry.ReplaySafe)
			return err == nil && !again
		}))
	})
	b.Run("serial/options", func(b *testing.B) {
		run(b, 1, repeat(func(int) bool {
			report := new(struct {
				trailer  metadata.MD
				peer     peer.Peer
				finished bool
				opts     [4]grpc.CallOption
			})
			escapedOptions = append(report.opts[:0], grpc.Trailer(&report.trailer), grpc.Peer(&report.peer),
				grpc.OnFinish(func(error) { report.finished = true }), grpc.StaticMethod())
			return true
		}))
	})
}

var escapedOptions []grpc.CallOption

// BenchmarkGRPCLoopback includes the work that an interceptor asks of grpc-go, such as copying trailers.
func BenchmarkGRPCLoopback(b *testing.B) {
	listener, server := must(net.Listen("tcp", "127.0.0.1:0")), grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	b.Cleanup(server.Stop)
	over := func(intercept grpc.UnaryClientInterceptor) func(*testing.B) op {
		return func(b *testing.B) op {
			conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithUnaryInterceptor(intercept), grpc.WithTransportCredentials(insecure.NewCredentials())))
			b.Cleanup(func() { _ = conn.Close() })
			client, req := healthpb.NewHealthClient(conn), new(healthpb.HealthCheckRequest)
			must(client.Check(ctx, req)) // connects
			return func(int) bool { _, err := client.Check(ctx, req); return err == nil }
		}
	}
	measure(b, "ours", over(retrygrpc.UnaryClientInterceptor(retry.NewStandard())))
	measure(b, "go-grpc-middleware", over(middleware.UnaryClientInterceptor(middleware.WithMax(3))))
}
