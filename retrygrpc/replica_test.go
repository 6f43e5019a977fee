package retrygrpc_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// A fleet is four replicas on loopback, of which the first is sick: it answers Unavailable at
// once, and says so if its health is checked. The others take 30 ms.
type fleet struct {
	serviceConfig string // if set, the client knows every replica; otherwise each new connection goes to the next
	maxAge        time.Duration
}

const (
	roundRobin    = `{"loadBalancingConfig": [{"round_robin": {}}]}`
	healthChecked = `{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}`
)

func (f fleet) start(t *testing.T) client {
	replicas := make([]resolver.Address, 4)
	for i := range replicas {
		s, checker := handling(func(context.Context) error { time.Sleep(30 * time.Millisecond); return nil }), health.NewServer()
		if i == 0 {
			s = failing(errUnavailable)
			checker.Shutdown()
		}
		l, server := must(net.Listen("tcp", "127.0.0.1:0")), grpc.NewServer(grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: f.maxAge}))
		pb.RegisterTestServiceServer(server, s)
		healthpb.RegisterHealthServer(server, checker)
		go func() { _ = server.Serve(l) }()
		t.Cleanup(server.Stop)
		replicas[i].Addr = l.Addr().String()
	}

	opts := retrygrpc.DialOptions(retry.NewStandard())
	if f.serviceConfig != "" {
		names := manual.NewBuilderWithScheme("passthrough")
		names.InitialState(resolver.State{Addresses: replicas})
		return dial(t, "fleet", append(opts, grpc.WithResolvers(names), grpc.WithDefaultServiceConfig(f.serviceConfig))...)
	}
	var dials atomic.Int64
	return dial(t, "fleet", append(opts, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", replicas[(dials.Add(1)-1)%4].Addr)
	}))...)
}

// lost makes 200 calls a second, and returns how many fail.
func (f fleet) lost(t *testing.T, calls int, opts ...grpc.CallOption) int64 {
	c, began := f.start(t), time.Now()
	var failed atomic.Int64
	var wg sync.WaitGroup
	for i := range calls {
		time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / 200)))
		wg.Go(func() {
			if c.unary(t.Context(), opts...) != nil {
				failed.Add(1)
			}
		})
	}
	wg.Wait()
	return failed.Load()
}

// The calls are not idempotent, so any that reaches the sick replica is lost.
func TestHealthChecksAvoidASickReplica(t *testing.T) {
	stuck, checked := fleet{}.lost(t, 40), fleet{serviceConfig: healthChecked}.lost(t, 40)
	if stuck != 40 || checked != 0 {
		t.Errorf("of 40 calls, %d are lost by default and %d with health checks", stuck, checked)
	}
	if *compare {
		compareFleets(t)
	}
}

func compareFleets(t *testing.T) {
	const calls = 200 * 60
	var wg sync.WaitGroup
	for name, f := range map[string]fleet{
		"the default":                   {},
		"MaxConnectionAge 15 s":         {maxAge: 15 * time.Second},
		"round_robin":                   {serviceConfig: roundRobin},
		"round_robin and health checks": {serviceConfig: healthChecked},
	} {
		wg.Go(func() {
			t.Logf("%s: lost %d of %d idempotent calls", name, f.lost(t, calls, retrygrpc.Repeatable()), calls)
		})
	}
	wg.Wait()
}
