package retrygrpc_test

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// A fleet is four replicas in memory, of which the first is sick: it answers Unavailable at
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
	listeners := map[string]*bufconn.Listener{}
	for i := range replicas {
		s, checker := handling(func(context.Context) error { time.Sleep(30 * time.Millisecond); return nil }), health.NewServer()
		if i == 0 {
			s = failing(errUnavailable)
			checker.Shutdown()
		}
		l, server := bufconn.Listen(1<<16), grpc.NewServer(grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: f.maxAge}))
		pb.RegisterTestServiceServer(server, s)
		healthpb.RegisterHealthServer(server, checker)
		go func() { _ = server.Serve(l) }()
		t.Cleanup(server.Stop)
		replicas[i].Addr = strconv.Itoa(i)
		listeners[replicas[i].Addr] = l
	}

	opts := retrygrpc.DialOptions(retry.NewStandard())
	if f.serviceConfig != "" {
		names := manual.NewBuilderWithScheme("passthrough")
		names.InitialState(resolver.State{Addresses: replicas})
		byAddress := dialing(func(addr string) *bufconn.Listener { return listeners[addr] })
		return dial(t, "fleet", append(opts, byAddress, grpc.WithResolvers(names), grpc.WithDefaultServiceConfig(f.serviceConfig))...)
	}
	var dials atomic.Int64
	return dial(t, "fleet", append(opts, dialing(func(string) *bufconn.Listener {
		return listeners[replicas[(dials.Add(1)-1)%4].Addr]
	}))...)
}

// lost makes 200 calls a second, and returns how many fail.
func (f fleet) lost(t *testing.T, calls int, opts ...grpc.CallOption) int64 {
	var failed atomic.Int64
	synctest.Test(t, func(t *testing.T) {
		c := f.start(t)
		var wg sync.WaitGroup
		for range calls {
			wg.Go(func() {
				if c.unary(t.Context(), opts...) != nil {
					failed.Add(1)
				}
			})
			time.Sleep(time.Second / 200)
		}
		wg.Wait()
	})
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
	for name, f := range map[string]fleet{
		"the default":                   {},
		"MaxConnectionAge 15 s":         {maxAge: 15 * time.Second},
		"round_robin":                   {serviceConfig: roundRobin},
		"round_robin and health checks": {serviceConfig: healthChecked},
	} {
		t.Logf("%s: lost %d of %d idempotent calls", name, f.lost(t, calls, retrygrpc.Repeatable()), calls)
	}
}
