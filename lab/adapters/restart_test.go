package adapters

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	grpchealth "google.golang.org/grpc/health"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
	"github.com/retryquota/retryquota/retryhttp"
)

// In these tests, one call that is not idempotent finds the server's port closed, and the real
// client has to dial again.

// refusingFor returns a dialer of l that refuses connections for length.
func refusingFor(l *testserver.PipeListener, length time.Duration) func(context.Context, string, string) (net.Conn, error) {
	back := time.Now().Add(length)
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if time.Now().Before(back) {
			return nil, &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
		}
		return l.Dial(ctx, network, addr)
	}
}

func TestOneHTTPRequestRidesOutARestart(t *testing.T) {
	for length := 200 * ms; length < 2*second; length += 100 * ms {
		synctest.Test(t, func(t *testing.T) {
			var requests atomic.Int64
			l := testserver.NewPipeListener()
			server := &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) })}
			go func() { _ = server.Serve(l) }()
			defer func() { _ = server.Close() }()

			client := &http.Client{Transport: retryhttp.NewTransport(&http.Transport{DialContext: refusingFor(l, length)})}
			resp, err := client.Post("http://api.test/", "text/plain", nil)
			if err != nil {
				t.Fatalf("a restart of %v: %v", length, err)
			}
			defer resp.Body.Close()
			if n := requests.Load(); n != 1 {
				t.Errorf("a restart of %v: %d requests", length, n)
			}
		})
	}
}

// grpc-go waits between dials, so the server has to be back somewhat sooner.
func TestOneGRPCCallRidesOutARestart(t *testing.T) {
	for length := 200 * ms; length <= 1500*ms; length += 100 * ms {
		synctest.Test(t, func(t *testing.T) {
			l, server := testserver.NewPipeListener(), grpc.NewServer()
			health.RegisterHealthServer(server, grpchealth.NewServer())
			go func() { _ = server.Serve(l) }()
			defer server.Stop()

			dial := refusingFor(l, length)
			conn, err := grpc.NewClient("passthrough:///memory", append(retrygrpc.DialOptions(retry.NewStandard()),
				grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return dial(ctx, "tcp", addr) }),
			)...)
			if err != nil {
				t.Fatal(err)
			}
			defer conn.Close()
			if _, err := health.NewHealthClient(conn).Check(t.Context(), new(health.HealthCheckRequest)); err != nil {
				t.Errorf("a restart of %v: %v", length, err)
			}
		})
	}
}
