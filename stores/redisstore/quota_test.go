package redisstore_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/internal/token"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/stores/internal/storecheck"
	"github.com/retryquota/retryquota/stores/redisstore"
)

// still takes time out of a quota, so that balances are exact.
func still(o *redisstore.QuotaOptions) {
	o.Trickle, o.Window, o.FlushInterval = 0, time.Hour, time.Hour
}

func patient(o *redisstore.QuotaOptions) { o.StoreTimeout = time.Minute }

func newQuota(t *testing.T, client redis.UniversalClient, key string, optFns ...func(*redisstore.QuotaOptions)) (*redisstore.Quota, *storecheck.Log) {
	log := new(storecheck.Log)
	q := redisstore.NewQuota(client, key, append(optFns, func(o *redisstore.QuotaOptions) { o.Logger = log.Logger() })...)
	t.Cleanup(func() { _ = q.Close() })
	return q, log
}

func take(t *testing.T, q retry.RateLimiter, cost uint) func() error {
	t.Helper()
	release, err := q.GetToken(t.Context(), cost)
	check(t, err)
	return release
}

// balance is what a refusal reports.
func balance(t *testing.T, q retry.RateLimiter) uint {
	t.Helper()
	var refusal ratelimit.QuotaExceededError
	if _, err := q.GetToken(t.Context(), math.MaxUint); !errors.As(err, &refusal) {
		t.Fatalf("the largest cost gave %v", err)
	}
	return refusal.Available
}

// wantBalance looks from another member of the fleet.
func wantBalance(t *testing.T, client redis.UniversalClient, key string, want uint) {
	t.Helper()
	q, log := newQuota(t, client, key, still, patient)
	if got := balance(t, q); got != want || q.Remaining() != want {
		t.Errorf("the fleet has %d tokens, want %d", got, want)
	}
	log.Want(t, 0, 0)
}

func TestQuotaIsShared(t *testing.T) {
	t.Parallel()
	everyServer(t, func(t *testing.T, client redis.UniversalClient) {
		long := strings.Repeat("k", 10_000)
		for _, key := range []string{"", "a b", "a+b", "{a}", "}", "a\r\n", long + "1", long + "2"} {
			q, _ := newQuota(t, client, key, still, patient)
			take(t, q, 100)
			release := take(t, q, 14)
			check(t, errors.Join(release(), release(), q.AddTokens(3), client.ScriptFlush(t.Context()).Err(), q.Close(), q.Close()))
			wantBalance(t, client, key, 403)
		}
		wantEveryKeyToExpire(t, client)
	})
}

// The same calls at the same times give the same balances. Only miniredis has a clock
// that can be set.
func TestScriptAgreesWithElastic(t *testing.T) {
	t.Parallel()
	type step struct {
		at            time.Time
		deposit, cost uint
		refund        bool
	}
	run := func(t *testing.T, q retry.RateLimiter, steps []step, goTo func(time.Time), flush func()) (balances []uint) {
		for _, s := range steps {
			goTo(s.at)
			check(t, q.AddTokens(s.deposit))
			if release, err := q.GetToken(t.Context(), s.cost); err == nil && s.refund {
				check(t, release())
			}
			flush()
			balances = append(balances, balance(t, q))
		}
		return balances
	}
	for seed, o := range []ratelimit.ElasticOptions{
		{Tokens: 50, Window: 10 * time.Second, Trickle: time.Second}, {Tokens: 50, Window: time.Second, Trickle: 70 * time.Millisecond},
		{Tokens: 50, Trickle: time.Second}, {Window: 10 * time.Second},
	} {
		rng, at := rand.New(rand.NewPCG(uint64(seed), 0)), time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
		steps := make([]step, 200)
		for i := range steps {
			at = at.Add(time.Duration(rng.IntN(30<<rng.IntN(10))) * time.Millisecond)
			steps[i] = step{at, rng.UintN(15), rng.UintN(25), rng.IntN(3) == 0}
		}
		var want []uint
		synctest.Test(t, func(t *testing.T) {
			local := ratelimit.NewElastic(func(opts *ratelimit.ElasticOptions) { *opts = o })
			want = run(t, local, steps, func(at time.Time) { time.Sleep(time.Until(at)) }, func() {})
		})
		server := miniredis.RunT(t)
		q, log := newQuota(t, connect(t, server.Addr()), "key", still, patient, func(opts *redisstore.QuotaOptions) { opts.ElasticOptions = o })
		if got := run(t, q, steps, server.SetTime, func() { check(t, q.Flush(t.Context())) }); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%+v:\ngot  %v\nwant %v", o, got, want)
		}
		log.Want(t, 0, 0)
	}
}

func TestFleetOfShortLivedClients(t *testing.T) {
	client := connect(t, anyServer(t))
	errBusy := retry.Mark(errors.New("busy"), retry.Transient)
	// live runs clients, 20 at a time, that each make some calls and exit.
	live := func(clients, calls int, op func(attempt int) error) (attempts, failed int64) {
		var (
			wg   sync.WaitGroup
			a, f atomic.Int64
		)
		for lane := range 20 {
			wg.Go(func() {
				for range (clients + lane) / 20 {
					q := redisstore.NewQuota(client, "orders", patient)
					r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.BaseDelay = q, 0 })
					for range calls {
						n := 0
						if _, err := retry.Do(t.Context(), r, func(context.Context) (int, error) { n++; return 0, op(n) }); err != nil {
							f.Add(1)
						}
						a.Add(int64(n))
					}
					if err := q.Close(); err != nil {
						t.Error(err)
					}
				}
			})
		}
		wg.Wait()
		return a.Load(), f.Load()
	}

	attempts, _ := live(1000, 5, func(int) error { return errBusy })
	t.Logf("load in the outage: %.4f", float64(attempts)/5000)
	if attempts < 5035 || attempts > 5100 {
		t.Errorf("%d attempts for 5,000 calls", attempts)
	}
	live(300, 1, func(int) error { return nil })
	if _, failed := live(100, 1, func(attempt int) error { return []error{errBusy, nil}[attempt-1] }); failed != 0 {
		t.Errorf("%d calls found no retry after the fleet was healthy again", failed)
	}
}

func TestSuccessNeverWaitsAndIsFlushed(t *testing.T) {
	server := testserver.Redis(t, "redis-server")
	client := connect(t, server.Addr)
	q, _ := newQuota(t, client, "key", still, patient, func(o *redisstore.QuotaOptions) { o.FlushInterval = time.Millisecond })
	release := take(t, q, 14)
	server.Pause()
	for range 1000 {
		check(t, q.AddTokens(1))
	}
	check(t, release())
	server.Resume()
	other, _ := newQuota(t, client, "key", still, patient)
	testserver.Eventually(t, "a flush in the background", func() bool { return balance(t, other) == 1500 })
}

func TestCanceledClaimsLoseNothing(t *testing.T) {
	client := connect(t, anyServer(t))
	q, log := newQuota(t, client, "key", still, patient)
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for i := range 100 {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*10*time.Microsecond)
				if release, err := q.GetToken(ctx, 5); err == nil {
					_ = release()
				}
				cancel()
			}
		})
	}
	wg.Wait()
	check(t, q.Close())
	wantBalance(t, client, "key", 500)
	log.Want(t, 0, 0)
}

func TestQuotaMaxWait(t *testing.T) {
	client := connect(t, anyServer(t))
	waiting := func(d time.Duration) *redisstore.Quota {
		q, _ := newQuota(t, client, "key", still, patient, func(o *redisstore.QuotaOptions) { o.MaxWait = d })
		return q
	}
	q, other := waiting(time.Hour), waiting(time.Millisecond)
	release := take(t, other, 500)
	if _, err := other.GetToken(t.Context(), 1); !errors.Is(err, ratelimit.QuotaExceededError{Requested: 1}) {
		t.Errorf("after MaxWait: %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := q.GetToken(ctx, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("after the deadline: %v", err)
	}

	var wg sync.WaitGroup
	for range 50 {
		wg.Go(func() {
			if _, err := q.GetToken(t.Context(), 10); err != nil {
				t.Error(err)
			}
		})
	}
	balance(t, q) // a cost above the capacity does not queue
	check(t, errors.Join(release(), other.Flush(t.Context())))
	wg.Wait()
	wantBalance(t, client, "key", 0)
}

func TestRetryerDecidesWithoutQueueing(t *testing.T) {
	q, _ := newQuota(t, connect(t, anyServer(t)), "key", still, patient, func(o *redisstore.QuotaOptions) { o.MaxWait = time.Hour })
	release := take(t, q, 500)
	call := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.BaseDelay = q, 0 }).Begin(t.Context())
	check(t, call.Wait())
	if again, err := call.Decide(retry.Mark(errors.New("busy"), retry.Transient), retry.ReplaySafe); !again {
		t.Fatal(err)
	}
	check(t, release())
	check(t, call.Wait())
	if got := balance(t, q); got != 486 {
		t.Errorf("the retry left %d tokens", got)
	}
}

// In an outage a retryer first asks for a raised price. Told that it may queue, it does so at the plain one.
func TestCostAboveTheCapacityMayStillQueue(t *testing.T) {
	client, atOnce := connect(t, anyServer(t)), token.WithoutQueueing(t.Context())
	for maxWait, want := range map[time.Duration]error{0: ratelimit.QuotaExceededError{Available: 500, Requested: 501}, time.Hour: token.MustQueue{}} {
		q, _ := newQuota(t, client, "key", still, patient, func(o *redisstore.QuotaOptions) { o.MaxWait = maxWait })
		if _, err := q.GetToken(atOnce, 501); !errors.Is(err, want) {
			t.Errorf("with a MaxWait of %v: got %v, want %v", maxWait, err, want)
		}
	}
}

func TestQuotaOutages(t *testing.T) {
	t.Parallel()
	storecheck.Outages(t, func(t *testing.T) (*testserver.Server, func(), func()) {
		server := testserver.Redis(t, "redis-server")
		client := connect(t, server.Addr)
		q, log := newQuota(t, client, "key", still, func(o *redisstore.QuotaOptions) { o.FlushInterval = time.Millisecond })
		balance(t, q)
		during := func() {
			if q.AddTokens(1) != nil || q.Flush(t.Context()) == nil {
				t.Error("Flush reached a server that is away")
			}
			granted := 0
			for range 100 {
				if _, err := q.GetToken(t.Context(), 14); err == nil {
					granted++
				}
			}
			if granted != 35 || q.Remaining() != 11 {
				t.Errorf("the local quota granted %d retries, and has %d tokens", granted, q.Remaining())
			}
		}
		after := func() {
			testserver.Eventually(t, "the quota to come back by itself", func() bool { return strings.Contains(log.String(), "is back") })
			take(t, q, 100)
			wantBalance(t, client, "key", 401)
			log.Want(t, 1, 1)
		}
		return server, during, after
	})
}

func TestLostRepliesMintAndLoseNothing(t *testing.T) {
	t.Parallel()
	addr := anyServer(t)
	proxy, direct := testserver.NewProxy(t, addr), connect(t, addr)
	q, _ := newQuota(t, connect(t, proxy.Addr), "key", still, func(o *redisstore.QuotaOptions) { o.StoreTimeout = 700 * time.Millisecond })
	take(t, q, 300)
	balance(t, q)

	proxy.CutReplies.Store(1) // go-redis sends the command again
	release := take(t, q, 14)
	wantBalance(t, direct, "key", 186)

	proxy.CutReplies.Store(1)
	check(t, errors.Join(release(), q.AddTokens(5), q.Flush(t.Context())))
	wantBalance(t, direct, "key", 205)

	proxy.MuteReplies.Store(1) // the quota itself sends it again, later
	storecheck.Promptly(t, func() {
		if q.AddTokens(7) != nil || q.Flush(t.Context()) == nil {
			t.Error("Flush succeeded without an answer")
		}
	})
	check(t, q.AddTokens(1))
	flushed := func() bool { return q.Flush(t.Context()) == nil }
	testserver.Eventually(t, "a flush", flushed) // while the first connection is still waiting
	wantBalance(t, direct, "key", 213)

	proxy.MuteReplies.Store(1) // the server pays, but the local quota has to answer
	take(t, q, 14)
	wantBalance(t, direct, "key", 199)
	check(t, q.Close()) // it tries even a server that is down
	wantBalance(t, direct, "key", 213)
}

func TestFrozenAndKilledProcess(t *testing.T) {
	t.Parallel()
	const invocations = 3
	if addr := storecheck.ChildAddr(); addr != "" {
		q, log := newQuota(t, connect(t, addr), "key", func(o *redisstore.QuotaOptions) { o.Trickle, o.Window = 0, time.Hour })
		for range invocations {
			check(t, errors.Join(take(t, q, 14)(), q.AddTokens(1), q.Flush(t.Context())))
			fmt.Printf("logged %q\n", log)
			_, _ = os.Stdin.Read(make([]byte, 1))
		}
		take(t, q, 14)
		fmt.Printf("logged %q\n", log)
		_, _ = os.Stdin.Read(make([]byte, 1))
		return
	}

	addr := anyServer(t)
	client, child := connect(t, addr), storecheck.Child(t, addr)
	in, err1 := child.StdinPipe()
	out, err2 := child.StdoutPipe()
	check(t, errors.Join(err1, err2, child.Start()))
	lines := bufio.NewScanner(out)
	for i := range uint(invocations + 1) {
		if !lines.Scan() || lines.Text() != `logged ""` {
			t.Fatalf("the process said %q", lines.Text())
		}
		if i < invocations {
			testserver.Freeze(t, child.Process)
			wantBalance(t, client, "key", 501+i)
			time.Sleep(400 * time.Millisecond) // longer than its store timeout and flush interval
			testserver.Thaw(t, child.Process)
			_, _ = in.Write([]byte{0})
		}
	}
	check(t, child.Process.Kill())
	_ = child.Wait()
	wantBalance(t, client, "key", 500+invocations-14)
}

const storedKey = "retryquota:1:{quota:my+orders}"

func TestQuotaLeavesForeignDataAlone(t *testing.T) {
	client := connect(t, anyServer(t))
	check(t, client.Set(t.Context(), storedKey, "precious", 0).Err())
	q, log := newQuota(t, client, "my orders", still, patient)
	take(t, q, 500)
	if got := balance(t, q); got != 0 || q.Remaining() != 0 {
		t.Errorf("the local quota has %d tokens, and reports %d", got, q.Remaining())
	}
	if value := client.Get(t.Context(), storedKey).Val(); value != "precious" {
		t.Errorf("someone else's data became %q", value)
	}
	if !strings.Contains(log.String(), storedKey) {
		t.Errorf("the warning does not name the key: %s", log)
	}
	log.Want(t, 1, 0)
}

// The first release wrote this after a deposit of 100 and a cost of 14.
func TestQuotaFormat1(t *testing.T) {
	client, now := connect(t, anyServer(t)), time.Now().UnixMicro()
	check(t, client.Set(t.Context(), storedKey, fmt.Sprintf("rqq1 586 %d %d 100 0 0 0 0 0 0 0 0 0", now, now), time.Hour).Err())
	wantBalance(t, client, "my orders", 586)
	for _, key := range client.Keys(t.Context(), "*").Val() {
		if value := client.Get(t.Context(), key).Val(); !regexp.MustCompile(`^(rqq1 586 \d+ \d+( 0)* 100( 0)*|rqr2 1 1 586 600 0)$`).MatchString(value) {
			t.Errorf("%s became %q", key, value)
		}
	}
}
