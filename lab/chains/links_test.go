package chains

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
	"github.com/retryquota/retryquota/retryhttp"
)

// A service looks up an item.
type service func(ctx context.Context, item string) error

// A link puts s behind a server, and returns a client of that which retries under r. The
// server answers any error with its own 503 or Unavailable, so nothing is passed up by
// accident. If signal is set, it tells its clients when a call beneath it has given up.
//
// A link fails the test if a success carries that signal.
type link func(t *testing.T, s service, r *retry.Standard, signal bool) service

func overHTTP(t *testing.T, s service, r *retry.Standard, signal bool) service {
	var handler http.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if err := s(req.Context(), req.URL.Path[1:]); err != nil {
			http.Error(w, "try later", http.StatusServiceUnavailable)
		}
	})
	if signal {
		handler = retryhttp.Handler(handler)
	}
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)

	client := &http.Client{Transport: retryhttp.NewTransport(server.Client().Transport, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return r }
	})}
	return func(ctx context.Context, item string) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+"/"+item, nil)
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return errors.New(resp.Status)
		}
		if value := resp.Header.Values("X-Should-Retry"); value != nil {
			t.Errorf("a success has X-Should-Retry %q", value)
		}
		return nil
	}
}

type grpcService struct {
	health.UnimplementedHealthServer
	lookUp service
}

func (s grpcService) Check(ctx context.Context, req *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	if err := s.lookUp(ctx, req.GetService()); err != nil {
		return nil, status.Error(codes.Unavailable, "try later")
	}
	return new(health.HealthCheckResponse), nil
}

func (s grpcService) Watch(req *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	_, err := s.Check(stream.Context(), req)
	return err
}

func grpcClient(t *testing.T, s service, signal bool, dialOpts ...grpc.DialOption) health.HealthClient {
	var opts []grpc.ServerOption
	if signal {
		opts = append(opts, grpc.UnaryInterceptor(retrygrpc.UnaryServerInterceptor()), grpc.StreamInterceptor(retrygrpc.StreamServerInterceptor()))
	}
	server := grpc.NewServer(opts...)
	health.RegisterHealthServer(server, grpcService{lookUp: s})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient(listener.Addr().String(), append(dialOpts,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(retrygrpc.Repeatable()))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return health.NewHealthClient(conn)
}

func unaryCalls(t *testing.T, client health.HealthClient) service {
	return func(ctx context.Context, item string) error {
		var trailer metadata.MD
		_, err := client.Check(ctx, &health.HealthCheckRequest{Service: item}, grpc.Trailer(&trailer))
		return checkTrailer(t, trailer, err)
	}
}

func checkTrailer(t *testing.T, trailer metadata.MD, err error) error {
	if value := trailer["grpc-retry-pushback-ms"]; err == nil && value != nil {
		t.Errorf("a success has the pushback %q", value)
	}
	return err
}

func overGRPC(t *testing.T, s service, r *retry.Standard, signal bool) service {
	return unaryCalls(t, grpcClient(t, s, signal, retrygrpc.DialOptions(r)...))
}

func overStream(t *testing.T, s service, r *retry.Standard, signal bool) service {
	client := grpcClient(t, s, signal, retrygrpc.DialOptions(r)...)
	return func(ctx context.Context, item string) error {
		stream, err := client.Watch(ctx, &health.HealthCheckRequest{Service: item})
		if err != nil {
			return err
		}
		_, err = stream.Recv()
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return checkTrailer(t, stream.Trailer(), err)
	}
}

// overStockGRPC has a client without this library, whose retry policy makes 3 attempts.
func overStockGRPC(t *testing.T, s service, _ *retry.Standard, signal bool) service {
	return unaryCalls(t, grpcClient(t, s, signal, grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
		"maxAttempts": 3, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`)))
}
