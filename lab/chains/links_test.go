package chains

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
	"github.com/retryquota/retryquota/retryhttp"
)

// A service looks up an item.
type service func(ctx context.Context, item string) error

var errNotFound = errors.New("no such item")

// A throttle is an answer that asks for a wait, in whole seconds.
type throttle time.Duration

func (throttle) Error() string { return "slow down" }

// A hop is what lies between two tiers.
type hop struct {
	server   service
	retryer  *retry.Standard // the client's
	signal   bool            // the server tells its clients when a call beneath it has given up
	inMemory bool            // as under synctest; otherwise on loopback
}

// listen returns the server's listener, and the client's way to it.
func (h hop) listen(t *testing.T) (net.Listener, func(context.Context) (net.Conn, error)) {
	if h.inMemory {
		listener := testserver.NewPipeListener()
		return listener, func(ctx context.Context) (net.Conn, error) { return listener.Dial(ctx, "", "") }
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return listener, func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
	}
}

// A link starts a hop's server, and returns its client. A throttle and errNotFound cross it as
// they are. The server answers any other error with its own 503 or Unavailable, so nothing is
// passed up by accident.
//
// A link fails the test if a success or errNotFound carries the signal.
type link func(*testing.T, hop) service

func overHTTP(t *testing.T, h hop) service {
	var handler http.Handler = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		var wait throttle
		switch err := h.server(req.Context(), req.URL.Path[1:]); {
		case errors.Is(err, errNotFound):
			w.WriteHeader(http.StatusNotFound)
		case errors.As(err, &wait):
			w.Header().Set("Retry-After", fmt.Sprint(time.Duration(wait).Seconds()))
			w.WriteHeader(http.StatusTooManyRequests)
		case err != nil:
			http.Error(w, "try later", http.StatusServiceUnavailable)
		}
	})
	if h.signal {
		handler = retryhttp.Handler(handler)
	}
	listener, dial := h.listen(t)
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })

	base := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) }}
	client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return h.retryer }
	})}
	return func(ctx context.Context, item string) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/"+item, nil)
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		return checkSignal(t, resp.Header.Values("X-Should-Retry"), errorOfResponse(resp))
	}
}

func errorOfResponse(resp *http.Response) error {
	switch resp.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusNotFound:
		return errNotFound
	case http.StatusTooManyRequests:
		wait, _ := retryhttp.RetryAfter(resp.Header)
		return throttle(wait)
	}
	return errors.New(resp.Status)
}

func checkSignal(t *testing.T, signal []string, err error) error {
	if signal != nil && (err == nil || errors.Is(err, errNotFound)) {
		t.Errorf("an answer with the error %v has the signal %q", err, signal)
	}
	return err
}

type grpcService struct {
	health.UnimplementedHealthServer
	lookUp service
}

func (s grpcService) Check(ctx context.Context, req *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	var wait throttle
	switch err := s.lookUp(ctx, req.GetService()); {
	case errors.Is(err, errNotFound):
		return nil, status.Error(codes.NotFound, err.Error())
	case errors.As(err, &wait):
		st, _ := status.New(codes.ResourceExhausted, err.Error()).WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Duration(wait))})
		return nil, st.Err()
	case err != nil:
		return nil, status.Error(codes.Unavailable, "try later")
	}
	return new(health.HealthCheckResponse), nil
}

func (s grpcService) Watch(req *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	_, err := s.Check(stream.Context(), req)
	return err
}

func grpcClient(t *testing.T, h hop, dialOpts ...grpc.DialOption) health.HealthClient {
	var opts []grpc.ServerOption
	if h.signal {
		opts = append(opts, grpc.UnaryInterceptor(retrygrpc.UnaryServerInterceptor()), grpc.StreamInterceptor(retrygrpc.StreamServerInterceptor()))
	}
	server := grpc.NewServer(opts...)
	health.RegisterHealthServer(server, grpcService{lookUp: h.server})
	listener, dial := h.listen(t)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient("passthrough:///localhost", append(dialOpts,
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(retrygrpc.Repeatable()))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return health.NewHealthClient(conn)
}

func errorOfCall(t *testing.T, trailer metadata.MD, err error) error {
	if status.Code(err) == codes.NotFound {
		err = errNotFound
	}
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			err = throttle(info.GetRetryDelay().AsDuration())
		}
	}
	return checkSignal(t, trailer["grpc-retry-pushback-ms"], err)
}

func unaryCalls(t *testing.T, client health.HealthClient) service {
	return func(ctx context.Context, item string) error {
		var trailer metadata.MD
		_, err := client.Check(ctx, &health.HealthCheckRequest{Service: item}, grpc.Trailer(&trailer))
		return errorOfCall(t, trailer, err)
	}
}

func overGRPC(t *testing.T, h hop) service {
	return unaryCalls(t, grpcClient(t, h, retrygrpc.DialOptions(h.retryer)...))
}

func overStream(t *testing.T, h hop) service {
	client := grpcClient(t, h, retrygrpc.DialOptions(h.retryer)...)
	return func(ctx context.Context, item string) error {
		stream, err := client.Watch(ctx, &health.HealthCheckRequest{Service: item})
		if err != nil {
			return err
		}
		_, err = stream.Recv()
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return errorOfCall(t, stream.Trailer(), err)
	}
}

// overCommittedStream has a server that sends its headers first, so its client never retries.
func overCommittedStream(t *testing.T, h hop) service {
	server := h.server
	h.server = func(ctx context.Context, item string) error {
		_ = grpc.SendHeader(ctx, nil)
		return server(ctx, item)
	}
	return overStream(t, h)
}

// overStockGRPC has a client without this library, whose retry policy makes 3 attempts.
func overStockGRPC(t *testing.T, h hop) service {
	return unaryCalls(t, grpcClient(t, h, grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
		"maxAttempts": 3, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`)))
}
