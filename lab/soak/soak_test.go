package soak

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

var length = flag.Duration("soak", 9*time.Second, "how long to run")

const (
	workersEach = 8
	phaseTime   = 300 * time.Millisecond
)

// A service is an HTTP server whose fault can be changed.
type service struct {
	*httptest.Server
	fault atomic.Pointer[http.HandlerFunc]
	conns atomic.Int64
}

func newService() *service {
	s := new(service)
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if fault := s.fault.Load(); fault != nil && *fault != nil && rand.IntN(4) > 0 {
			(*fault)(w, r)
			return
		}
		fmt.Fprint(w, "{}")
	}))
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		s.conns.Add(map[http.ConnState]int64{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	s.Start()
	return s
}

// faults is one cycle. nil is health.
var faults = []http.HandlerFunc{
	nil,
	func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "{}", http.StatusServiceUnavailable) },
	nil,
	func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "{}", http.StatusTooManyRequests) },
	nil,
	func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	nil,
	func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusBadGateway)
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	},
	nil,
}

// An audit works out from events what a quota should hold. The quota has no trickle and a
// window longer than the run, so that it drops nothing.
type audit struct {
	quota    retry.RateLimiter
	gain     atomic.Int64
	outcomes [retry.Abandoned + 1]atomic.Int64
}

func timeless(o *ratelimit.ElasticOptions) {
	o.Window, o.Trickle, o.MaxWait = 1000*time.Hour, 0, 20*time.Millisecond
}

func (a *audit) retryer() *retry.Standard {
	return retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.AttemptTimeout, o.BaseDelay, o.ThrottleBaseDelay = a.quota, 100*time.Millisecond, 10*time.Millisecond, 20*time.Millisecond
		o.Observe = func(_ context.Context, e retry.Event) {
			switch a.outcomes[e.Outcome].Add(1); {
			case e.Outcome == retry.Retrying:
				a.gain.Add(-int64(e.Cost))
			case e.Outcome == retry.Succeeded && e.Attempt == 1:
				a.gain.Add(1)
			case e.Outcome == retry.Succeeded, e.Outcome == retry.Abandoned:
				a.gain.Add(int64(e.Cost))
			}
		}
	})
}

func (a *audit) check(t *testing.T, name string) {
	var refusal ratelimit.QuotaExceededError
	_, err := a.quota.GetToken(t.Context(), 1<<31)
	if want := 500 + a.gain.Load(); !errors.As(err, &refusal) || int64(refusal.Available) != want {
		t.Errorf("%s: want %d tokens, got %v", name, want, err)
	}
	line := fmt.Sprintf("%s: %d tokens", name, refusal.Available)
	for outcome := range a.outcomes {
		line += fmt.Sprintf(", %d %v", a.outcomes[outcome].Load(), retry.Outcome(outcome))
	}
	if t.Log(line); a.outcomes[retry.Succeeded].Load() == 0 || a.outcomes[retry.Retrying].Load() == 0 {
		t.Errorf("%s was not exercised", name)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func fetch(ctx context.Context, client *http.Client, url string) error {
	body := io.NewSectionReader(strings.NewReader("payload"), 0, 7)
	resp, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodPut, url, body)))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return retry.Mark(errors.New(resp.Status), retry.Transient)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}

func TestSoak(t *testing.T) {
	logging.Disable()
	quiet := slog.New(slog.DiscardHandler)
	steadyProxy := testserver.NewProxy(t, testserver.Redis(t, "redis-server").Addr)
	shakyRedis, shakyMemcached := testserver.Redis(t, "redis-server"), testserver.Memcached(t)
	goroutinesBefore := runtime.NumGoroutine()

	svc, base := newService(), &http.Transport{MaxIdleConnsPerHost: 64}
	plain := &http.Client{Transport: base}
	steady, shaky := redis.NewClient(&redis.Options{Addr: steadyProxy.Addr}), redis.NewClient(&redis.Options{Addr: shakyRedis.Addr})
	memcached := memcache.New(shakyMemcached.Addr)
	memcached.MaxIdleConns = 32

	// The audited fleet quota only loses replies. The other one loses its server too.
	fleet := redisstore.NewQuota(steady, "audited", func(o *redisstore.QuotaOptions) {
		timeless(&o.ElasticOptions)
		o.StoreTimeout = time.Minute
	})
	shakyFleet := redisstore.NewQuota(shaky, "shaky", func(o *redisstore.QuotaOptions) { o.Logger = quiet })
	audits := map[string]*audit{"http": {quota: ratelimit.NewElastic(timeless)}, "sdk": {quota: ratelimit.NewElastic(timeless)}, "fleet": {quota: fleet}}

	limit := must(budget.New(func(o *budget.Options) { o.PerSecond = 300 }))
	var windows []*window.Limiter
	for _, store := range []window.Store{window.NewMemoryStore(), redisstore.New(shaky), memcachestore.New(memcached)} {
		windows = append(windows, must(window.New(store, 50, time.Second, func(o *window.Options) { o.Logger, o.FallbackLimit = quiet, 20 })))
	}
	retrying := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return audits["http"].retryer() }
		o.Admit = func(req *http.Request) error {
			key := []string{"hot", strconv.Itoa(rand.Int())}[rand.IntN(2)] // new keys without end
			return errors.Join(limit.Wait(req.Context(), 1), windows[rand.IntN(len(windows))].Wait(req.Context(), key, 1))
		}
	})}
	sdkRetryer := audits["sdk"].retryer()
	db := dynamodb.New(dynamodb.Options{
		Region: "us-east-1", BaseEndpoint: aws.String(svc.URL), HTTPClient: plain, Retryer: sdkRetryer,
		Credentials: credentials.NewStaticCredentialsProvider("AKIDEXAMPLE", "dummy", ""),
	}, dynamodb.WithAPIOptions(sdkRetryer.Attach))
	do := func(r *retry.Standard) func(context.Context) {
		return func(ctx context.Context) {
			_, _ = retry.Do(ctx, r, func(ctx context.Context) (int, error) { return 0, fetch(ctx, plain, svc.URL) })
		}
	}

	running, stop := context.WithCancel(t.Context())
	var workers sync.WaitGroup
	for _, call := range []func(context.Context){
		func(ctx context.Context) { _ = fetch(ctx, retrying, svc.URL) },
		func(ctx context.Context) { _, _ = db.ListTables(ctx, nil) },
		do(audits["fleet"].retryer()),
		do(retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = shakyFleet })),
	} {
		for range workersEach {
			workers.Go(func() {
				for pause.For(running, pause.Jitter(20*time.Millisecond)) == nil {
					ctx, cancel := context.WithTimeout(running, pause.Jitter(time.Second))
					impatience := time.AfterFunc(pause.Jitter(300*time.Millisecond), cancel)
					call(ctx)
					impatience.Stop()
					cancel()
				}
			})
		}
	}

	var heaps, goroutines, conns []int64
	for cycle, start := 0, time.Now(); cycle < 3 || time.Since(start) < *length; cycle++ {
		outage := [][2]func(){
			{shakyRedis.Pause, shakyRedis.Resume}, {shakyMemcached.Kill, shakyMemcached.Start},
			{shakyRedis.Kill, shakyRedis.Start}, {shakyMemcached.Pause, shakyMemcached.Resume},
		}[cycle%4]
		steadyProxy.CutReplies.Store(1)
		for phase := range faults {
			if svc.fault.Store(&faults[phase]); phase == 1 || phase == 4 {
				outage[phase/4]()
			}
			time.Sleep(phaseTime)
		}
		heaps, goroutines = append(heaps, testheap.Live()>>10), append(goroutines, int64(runtime.NumGoroutine()))
		conns = append(conns, svc.conns.Load()+int64(steady.PoolStats().TotalConns+shaky.PoolStats().TotalConns))
	}
	stop()
	workers.Wait()
	wantFlat(t, "heap in KiB", heaps, 3<<10)
	wantFlat(t, "goroutines", goroutines, 100)
	wantFlat(t, "connections", conns, 40)

	if err := fleet.Flush(t.Context()); err != nil {
		t.Error(err)
	}
	for name, a := range audits {
		a.check(t, name)
	}
	if err := errors.Join(fleet.Close(), shakyFleet.Close(), steady.Close(), shaky.Close(), memcached.Close()); err != nil {
		t.Error(err)
	}
	testserver.Eventually(t, "the connections to close", func() bool {
		base.CloseIdleConnections() // which leaves those that a leaked body holds
		return svc.conns.Load() == 0
	})
	svc.Close()
	testserver.Eventually(t, "the goroutines to end", func() bool { return runtime.NumGoroutine() <= goroutinesBefore })
}

// wantFlat compares the medians of the first and last thirds of the samples.
func wantFlat(t *testing.T, what string, samples []int64, slack int64) {
	third := len(samples) / 3
	first, last := slices.Sorted(slices.Values(samples[:third]))[third/2], slices.Sorted(slices.Values(samples[len(samples)-third:]))[third/2]
	if t.Logf("%s: %d at first, %d at last", what, first, last); last > first+slack {
		t.Errorf("%s grew", what)
	}
}
