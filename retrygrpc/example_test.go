package retrygrpc_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	grpchealth "google.golang.org/grpc/health"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// A healthServer answers with the error of check, which is given the request's number.
type healthServer struct {
	health.UnimplementedHealthServer
	requests atomic.Int32
	check    func(ctx context.Context, n int32) error
}

func (s *healthServer) Check(ctx context.Context, _ *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	return &health.HealthCheckResponse{Status: health.HealthCheckResponse_SERVING}, s.check(ctx, s.requests.Add(1))
}

func (s *healthServer) Watch(req *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	resp, err := s.Check(stream.Context(), req)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

func unavailableFor(requests int32) *healthServer {
	return &healthServer{check: func(_ context.Context, n int32) error {
		if n <= requests {
			return status.Error(codes.Unavailable, "try later")
		}
		return nil
	}}
}

// start serves s on loopback, and returns the address.
func start(server *grpc.Server, s health.HealthServer) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	health.RegisterHealthServer(server, s)
	go func() { _ = server.Serve(listener) }()
	return listener.Addr().String()
}

func connect(target string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(target, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		log.Fatal(err)
	}
	return conn
}

func Example() {
	server := grpc.NewServer()
	defer server.Stop()
	target, creds := start(server, unavailableFor(1)), insecure.NewCredentials()

	r := retry.NewStandard() // one for each dependency
	conn, err := grpc.NewClient(target, append(retrygrpc.DialOptions(r), grpc.WithTransportCredentials(creds))...)
	if err != nil {
		fmt.Println(err)
		return
	}
	defer conn.Close()

	resp, err := health.NewHealthClient(conn).Check(context.Background(), &health.HealthCheckRequest{}, retrygrpc.Repeatable())
	fmt.Println(resp.GetStatus(), err)
	// Output: SERVING <nil>
}

func ExampleOptions() {
	server := grpc.NewServer()
	defer server.Stop()
	r := retry.NewStandard()

	opts := retrygrpc.DialOptions(r, func(o *retrygrpc.Options) {
		declared := o.Idempotent
		o.Idempotent = func(method string) bool {
			return declared(method) || strings.HasPrefix(method, "/grpc.health.v1.Health/")
		}
	})
	conn := connect(start(server, unavailableFor(1)), opts...)
	defer conn.Close()

	stream, err := health.NewHealthClient(conn).Watch(context.Background(), &health.HealthCheckRequest{})
	for err == nil {
		var resp *health.HealthCheckResponse
		resp, err = stream.Recv()
		if err == nil {
			fmt.Println(resp.GetStatus())
		}
	}
	fmt.Println(err)
	// Output:
	// SERVING
	// EOF
}

func ExampleWithOptions() {
	server := grpc.NewServer()
	defer server.Stop()
	conn := connect(start(server, unavailableFor(100)), retrygrpc.DialOptions(retry.NewStandard())...)
	defer conn.Close()
	ctx, client, req := context.Background(), health.NewHealthClient(conn), &health.HealthCheckRequest{}

	_, err := client.Check(ctx, req, retrygrpc.Repeatable(), retrygrpc.WithOptions(func(o *retry.StandardOptions) {
		o.MaxAttempts, o.AttemptTimeout = 2, 5*time.Second
	}))
	var stop *retry.Error
	if errors.As(err, &stop) {
		fmt.Println(status.Code(err), stop.Reason, stop.Attempts)
	}
	// Output: Unavailable attempts_spent 2
}

func ExampleClassify() {
	server := grpc.NewServer()
	defer server.Stop()
	conn := connect(start(server, unavailableFor(1))) // without interceptors
	defer conn.Close()
	ctx, client, req := context.Background(), health.NewHealthClient(conn), &health.HealthCheckRequest{}

	r := retry.NewStandard(func(o *retry.StandardOptions) { o.Classify = retrygrpc.Classify })
	resp, err := retry.Do(ctx, r, func(ctx context.Context) (*health.HealthCheckResponse, error) {
		return client.Check(ctx, req)
	})
	fmt.Println(resp.GetStatus(), err)
	// Output: SERVING <nil>
}

// Each attempt goes to the next replica that reports itself healthy. The target's name must
// resolve to all of them, and the program must import google.golang.org/grpc/health.
func Example_replicas() {
	server := grpc.NewServer()
	defer server.Stop()
	target := start(server, grpchealth.NewServer())

	opts := append(retrygrpc.DialOptions(retry.NewStandard()), grpc.WithDefaultServiceConfig(
		`{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}`))
	conn := connect(target, opts...)
	defer conn.Close()

	resp, err := health.NewHealthClient(conn).Check(context.Background(), &health.HealthCheckRequest{})
	fmt.Println(resp.GetStatus(), err)
	// Output: SERVING <nil>
}

// A client calls a server, which calls a backend that is down. Only the server retries.
func ExampleUnaryServerInterceptor() {
	call := func(ctx context.Context, conn *grpc.ClientConn) error {
		_, err := health.NewHealthClient(conn).Check(ctx, &health.HealthCheckRequest{}, retrygrpc.Repeatable())
		return err
	}
	backend, down := grpc.NewServer(), unavailableFor(100)
	defer backend.Stop()
	failFast := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxHold = 0 })
	toBackend := connect(start(backend, down), retrygrpc.DialOptions(failFast)...)
	defer toBackend.Close()

	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(retrygrpc.UnaryServerInterceptor()),
		grpc.ChainStreamInterceptor(retrygrpc.StreamServerInterceptor()),
	)
	defer server.Stop()
	middle := &healthServer{check: func(ctx context.Context, _ int32) error { return call(ctx, toBackend) }}
	toServer := connect(start(server, middle), retrygrpc.DialOptions(retry.NewStandard())...)
	defer toServer.Close()

	fmt.Println(call(context.Background(), toServer))
	fmt.Println("requests to the backend:", down.requests.Load())
	// Output:
	// rpc error: code = Unavailable desc = try later; gave up after 1 attempt: the server said not to retry
	// requests to the backend: 3
}
