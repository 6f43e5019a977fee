package soak

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

var length = flag.Duration("soak", 9*time.Second, "how long to run")

const (
	workersEach = 8
	phaseTime   = 250 * time.Millisecond
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// admission returns a budget and a window on each store, as an Options.Admit.
func admission(logger *slog.Logger, stores ...window.Store) func(*http.Request) error {
	limit := must(budget.New(func(o *budget.Options) { o.PerSecond = 300 }))
	var windows []*window.Limiter
	for _, store := range stores {
		windows = append(windows, must(window.New(store, 50, time.Second, func(o *window.Options) { o.Logger, o.FallbackLimit = logger, 20 })))
	}
	return func(req *http.Request) error {
		key := []string{"hot", strconv.Itoa(rand.Int())}[rand.IntN(2)] // new keys without end
		return errors.Join(limit.Wait(req.Context(), 1), windows[rand.IntN(len(windows))].Wait(req.Context(), key, 1))
	}
}

// work makes calls until running ends, each with calling held. Each has a deadline, and may be canceled sooner.
func work(running context.Context, calling sync.Locker, call func(context.Context)) {
	for pause.For(running, pause.Jitter(20*time.Millisecond)) == nil {
		calling.Lock()
		ctx, cancel := context.WithTimeout(running, pause.Jitter(time.Second))
		impatience := time.AfterFunc(pause.Jitter(500*time.Millisecond), cancel)
		call(ctx)
		impatience.Stop()
		cancel()
		calling.Unlock()
	}
}

func TestSoak(t *testing.T) {
	logging.Disable()
	quiet := slog.New(slog.DiscardHandler)
	steadyProxy := testserver.NewProxy(t, testserver.Redis(t, "redis-server").Addr)
	shakyRedis, shakyMemcached := testserver.Redis(t, "redis-server"), testserver.Memcached(t)
	goroutinesBefore := runtime.NumGoroutine()

	svc, base := startServices(), &http.Transport{MaxIdleConnsPerHost: 64}
	plain := &http.Client{Transport: base}
	steady, shaky := redis.NewClient(&redis.Options{Addr: steadyProxy.Addr}), redis.NewClient(&redis.Options{Addr: shakyRedis.Addr})
	memcached := memcache.New(shakyMemcached.Addr)
	memcached.MaxIdleConns = 20

	// The audited fleet quota only loses replies. The other one loses its server too.
	fleet := redisstore.NewQuota(steady, "audited", func(o *redisstore.QuotaOptions) {
		timeless(&o.ElasticOptions)
		o.StoreTimeout = time.Minute
	})
	shakyFleet := redisstore.NewQuota(shaky, "shaky", func(o *redisstore.QuotaOptions) { o.Logger = quiet })

	// Each client makes a call func of a retryer.
	viaDo := func(r *retry.Standard) func(context.Context) {
		return func(ctx context.Context) {
			_, _ = retry.Do(ctx, r, func(ctx context.Context) (int, error) { return 0, svc.fetch(ctx, plain) })
		}
	}
	viaHTTP := func(r *retry.Standard) func(context.Context) {
		client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard { return r }
			o.Admit = admission(quiet, window.NewMemoryStore(), redisstore.New(shaky), memcachestore.New(memcached))
		})}
		return func(ctx context.Context) { _ = svc.fetch(ctx, client) }
	}
	viaSDK := func(r *retry.Standard) func(context.Context) {
		db := dynamodb.New(dynamodb.Options{
			Region: "us-east-1", BaseEndpoint: aws.String(svc.http.URL), HTTPClient: plain, Retryer: r,
			Credentials: credentials.NewStaticCredentialsProvider("AKIDEXAMPLE", "dummy", ""),
		}, dynamodb.WithAPIOptions(r.Attach))
		return func(ctx context.Context) { _, _ = db.ListTables(ctx, nil) }
	}
	var grpcConns []*grpc.ClientConn
	dial := func(r *retry.Standard) health.HealthClient {
		conn := must(grpc.NewClient(svc.grpcAddr, append(retrygrpc.DialOptions(r),
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(retrygrpc.Repeatable()))...))
		grpcConns = append(grpcConns, conn)
		return health.NewHealthClient(conn)
	}
	viaGRPC := func(r *retry.Standard) func(context.Context) {
		client := dial(r)
		return func(ctx context.Context) {
			if rand.IntN(2) == 0 {
				watch(ctx, client)
			} else {
				_, _ = client.Check(ctx, new(health.HealthCheckRequest))
			}
		}
	}

	running, stop := context.WithCancel(t.Context())
	var workers sync.WaitGroup
	var idle sync.RWMutex // locked while no call is under way
	start := func(call func(context.Context)) {
		for range workersEach {
			workers.Go(func() { work(running, idle.RLocker(), call) })
		}
	}
	var audits []*audit
	startAudited := func(a *audit, client func(*retry.Standard) func(context.Context)) {
		audits = append(audits, a)
		call := client(a.retryer())
		start(func(ctx context.Context) { a.run(ctx, t, call) })
	}
	start(viaDo(retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = shakyFleet })))
	startAudited(&audit{name: "fleet", quota: fleet}, viaDo)
	for name, client := range map[string]func(*retry.Standard) func(context.Context){"HTTP": viaHTTP, "SDK": viaSDK, "gRPC": viaGRPC} {
		startAudited(&audit{name: name, quota: ratelimit.NewElastic(timeless), retires: name != "gRPC"}, client)
		startAudited(&audit{name: name + " with Adaptive", quota: ratelimit.NewElastic(timeless), retires: name != "gRPC", adaptive: true}, client)
	}
	limited := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxInFlight, o.AttemptTimeout = slots, 100*time.Millisecond })
	start(careless(limited, svc, plain, dial(limited)))

	storeFaults := []struct{ begin, end func() }{
		{shakyRedis.Pause, shakyRedis.Resume}, {shakyMemcached.Kill, shakyMemcached.Start},
		{shakyRedis.Kill, shakyRedis.Start}, {shakyMemcached.Pause, shakyMemcached.Resume},
	}
	var heaps, goroutines, conns []int64
	// A slow machine needs more rounds until everything has happened.
	needsMore := func(round int) bool {
		return round < 3 || round < 20 && slices.ContainsFunc(audits, (*audit).unexercised)
	}
	for round, began := 0, time.Now(); needsMore(round) || time.Since(began) < *length; round++ {
		steadyProxy.CutReplies.Store(1)
		for _, a := range audits {
			a.topUp(500)
		}
		for phase, f := range cycle {
			svc.fault.Store(int32(f))
			switch storeFault := storeFaults[round%len(storeFaults)]; phase {
			case 3:
				storeFault.begin()
			case 7:
				storeFault.end()
			}
			time.Sleep(phaseTime)
		}
		idle.Lock()  // what is allocated during a collection counts as live
		runtime.GC() // it takes two to empty a sync.Pool
		heaps, goroutines = append(heaps, testheap.Live()>>10), append(goroutines, int64(runtime.NumGoroutine()))
		conns = append(conns, svc.httpConns.Load()+int64(steady.PoolStats().TotalConns+shaky.PoolStats().TotalConns))
		idle.Unlock()
	}
	stop()
	workers.Wait()
	wantFlat(t, "heap in KiB", heaps, 3<<10)
	wantFlat(t, "goroutines", goroutines, 100)
	wantFlat(t, "connections", conns, 40)

	if err := fleet.Flush(t.Context()); err != nil {
		t.Error(err)
	}
	for _, a := range audits {
		a.finish(t)
	}
	wantSlotsFree(t, "careless callers", limited)
	errs := []error{fleet.Close(), shakyFleet.Close(), steady.Close(), shaky.Close(), memcached.Close()}
	for _, conn := range grpcConns {
		errs = append(errs, conn.Close())
	}
	if err := errors.Join(errs...); err != nil {
		t.Error(err)
	}
	testserver.Eventually(t, "the connections to close", func() bool {
		base.CloseIdleConnections() // which leaves those that a leaked body holds
		return svc.httpConns.Load() == 0
	})
	svc.http.Close()
	svc.grpc.Stop()
	testserver.Eventually(t, "the goroutines to end", func() bool { return runtime.NumGoroutine() <= goroutinesBefore })
}

// wantFlat compares the medians of the first and last thirds of the samples.
func wantFlat(t *testing.T, what string, samples []int64, slack int64) {
	third := len(samples) / 3
	first, last := slices.Sorted(slices.Values(samples[:third]))[third/2], slices.Sorted(slices.Values(samples[len(samples)-third:]))[third/2]
	t.Logf("%s: %d at first, %d at last", what, first, last)
	if last > first+slack {
		t.Errorf("%s grew", what)
	}
}
