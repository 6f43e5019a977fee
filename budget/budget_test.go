package budget_test

import (
	"context"
	"errors"
	"math"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

func empty(t *testing.T, capacity uint, perSecond float64, clock budget.Clock) *budget.Budget {
	t.Helper()
	b, err := budget.New(func(o *budget.Options) { o.Capacity, o.PerSecond, o.Clock = capacity, perSecond, clock })
	if err != nil || b.TryConsume(capacity) != nil {
		t.Fatal("no full budget: ", err)
	}
	return b
}

func TestBadOptionsNameTheField(t *testing.T) {
	for _, rate := range []float64{0, -1, math.NaN(), math.Inf(1), math.Inf(-1), 1e-300, 1e300} {
		if _, err := budget.New(func(o *budget.Options) { o.PerSecond = rate }); err == nil || !strings.Contains(err.Error(), "PerSecond") {
			t.Errorf("PerSecond %v: %v", rate, err)
		}
	}
	if _, err := budget.New(func(o *budget.Options) { o.Capacity = 0 }); err == nil || !strings.Contains(err.Error(), "Capacity") {
		t.Errorf("Capacity 0: %v", err)
	}
}

func TestRatesAreExact(t *testing.T) {
	for _, tt := range []struct {
		perSecond float64
		cost      uint
		wait      time.Duration
	}{
		{1.0 / 3, 1, 3 * time.Second}, {0.1, 3, 30 * time.Second}, {1.0 / 86400, 1, 24 * time.Hour},
		{3, 1, 333_333_334}, {3, 3, time.Second}, {1e9, 7, 7}, {7e8, 7, 10}, {123456789, 123456789, time.Second},
		{1e18, 2e9, 2}, {1e-9, 1, 1e18}, {1e-9, 100, math.MaxInt64},
	} {
		b := empty(t, tt.cost, tt.perSecond, budget.NewManualClock(time.Time{}))
		if err := b.TryConsume(tt.cost); !errors.Is(err, budget.ExhaustedError{RetryAfter: tt.wait}) {
			t.Errorf("%d tokens at %v a second: %#v, want a wait of %d", tt.cost, tt.perSecond, err, tt.wait)
		}
	}
}

func TestExhaustedErrorRoundsUp(t *testing.T) {
	for wait, want := range map[time.Duration]string{3e9: "3s", 2e9 + 1: "3s", 1: "1ms", 999_000_001: "1s", 90e9: "1m30s"} {
		if got := (budget.ExhaustedError{RetryAfter: wait}).Error(); got != "rate: exhausted, retry in "+want {
			t.Errorf("%v: %s", wait, got)
		}
	}
}

func TestTooCostlyNeverWaits(t *testing.T) {
	b := empty(t, 5, 1, nil)
	if !errors.Is(b.TryConsume(6), budget.ErrTooCostly) || !errors.Is(b.Wait(t.Context(), math.MaxUint), budget.ErrTooCostly) {
		t.Error("want ErrTooCostly")
	}
}

func TestConcurrentCallersGetTheCapacity(t *testing.T) {
	b := empty(t, 1000, 1e-6, nil)
	b.Refund(math.MaxUint)
	var (
		wg      sync.WaitGroup
		allowed atomic.Int64
	)
	for range 64 {
		wg.Go(func() {
			for range 50 {
				if b.TryConsume(1) == nil {
					allowed.Add(1)
				}
			}
		})
	}
	wg.Wait()
	if allowed.Load() != 1000 {
		t.Errorf("%d allowed", allowed.Load())
	}
}

func wait(ctx context.Context, b *budget.Budget, cost uint) <-chan error {
	result := make(chan error, 1)
	go func() { result <- b.Wait(ctx, cost) }()
	synctest.Wait()
	return result
}

func TestWaitIsInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := empty(t, 10, 1, nil), time.Now()
		ctx, cancel := context.WithCancel(t.Context())
		leaver, large, small := wait(ctx, b, 10), wait(t.Context(), b, 8), wait(t.Context(), b, 1)
		time.AfterFunc(time.Second, cancel)
		time.AfterFunc(2*time.Second, func() { b.Refund(3) })
		for _, step := range []struct {
			result <-chan error
			err    error
			at     time.Duration
		}{{leaver, context.Canceled, time.Second}, {large, nil, 5 * time.Second}, {small, nil, 6 * time.Second}} {
			if err := <-step.result; !errors.Is(err, step.err) || time.Since(start) != step.at {
				t.Errorf("%v at %v, want %v at %v", err, time.Since(start), step.err, step.at)
			}
		}
	})
}

func TestWaitGivesUpBeforeADeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := empty(t, 10, 1, nil), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		err := b.Wait(ctx, 3)
		if !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, budget.ExhaustedError{RetryAfter: 3 * time.Second}) {
			t.Errorf("got %v", err)
		}
		if took := time.Since(start); took != 0 {
			t.Errorf("giving up took %v", took)
		}
	})
}

func TestDeadlineBehindOthersIsARefusal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := empty(t, 10, 1, nil)
		first := wait(t.Context(), b, 10)
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		err := b.Wait(ctx, 1)
		if !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, budget.ExhaustedError{RetryAfter: 8 * time.Second}) {
			t.Errorf("got %v", err)
		}
		if err := <-first; err != nil {
			t.Error(err)
		}
	})
}

func TestDeadlineThatHasPassedIsNotRetried(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	if err := empty(t, 10, 1, nil).Wait(ctx, 1); !errors.Is(err, context.DeadlineExceeded) || retry.Classify(err) != retry.Fatal {
		t.Errorf("got %v, which is %v", err, retry.Classify(err))
	}
}

func TestRefusalForADeadlineIsNotRetried(t *testing.T) {
	for _, ahead := range []uint{0, 10} { // refused at once, or at the deadline behind another waiter
		synctest.Test(t, func(t *testing.T) {
			b, quota := empty(t, 10, 1, nil), ratelimit.NewElastic()
			first := wait(t.Context(), b, ahead)
			r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.AttemptTimeout = quota, 2*time.Second })
			attempts := 0
			_, err := retry.Do(t.Context(), r, func(ctx context.Context) (int, error) {
				attempts++
				return 0, b.Wait(ctx, 5)
			})
			if attempts != 1 || quota.Remaining() != 500 {
				t.Errorf("behind %d: %d attempts left %d tokens", ahead, attempts, quota.Remaining())
			}
			if !errors.As(err, new(budget.ExhaustedError)) {
				t.Errorf("behind %d: got %v", ahead, err)
			}
			if err := <-first; err != nil {
				t.Error(err)
			}
		})
	}
}

// The clock moves a millisecond at a time, as real timers do.
func TestLateWakingLosesNoTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := budget.NewManualClock(time.Now())
		b := empty(t, 1, 5000, clock)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		var served atomic.Int64
		for range 50 {
			go func() {
				for b.Wait(ctx, 1) == nil {
					served.Add(1)
				}
			}()
		}
		for range 1000 {
			synctest.Wait()
			clock.Advance(time.Millisecond)
		}
		synctest.Wait()
		if served.Load() != 5000 {
			t.Errorf("%d were served in a second, want 5000", served.Load())
		}
	})
}

func TestCanceledWaitersTakeNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := empty(t, 1000, 1000, nil), time.Now()
		var (
			wg    sync.WaitGroup
			taken atomic.Int64
		)
		for i := range 500 { // many are canceled at the moment of their turn
			wg.Go(func() {
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(time.Duration(i%100)*time.Millisecond, cancel)
				if b.Wait(ctx, 1) == nil {
					taken.Add(1)
				}
			})
		}
		wg.Wait()
		if left := int64(b.Snapshot().Tokens); taken.Load()+left != time.Since(start).Milliseconds() {
			t.Errorf("after %v, %d were taken and %d are left", time.Since(start), taken.Load(), left)
		}
	})
}

func TestManualClockDrivesWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := budget.NewManualClock(time.Now())
		result := wait(t.Context(), empty(t, 10, 1, clock), 3)
		clock.Advance(3*time.Second - 1)
		time.Sleep(time.Hour)
		if len(result) != 0 {
			t.Fatal("Wait returned early")
		}
		clock.Advance(1)
		if err := <-result; err != nil {
			t.Fatal(err)
		}
	})
}

func TestCosts(t *testing.T) {
	costs, err := budget.NewCosts(1, map[string]uint{
		"GET /v2/status": 0, "/v2/items/{id}": 2, "POST /v2/items/{id}": 5, "get Bulk.test/": 9, "/files/": 7, "GET /{$}": 4,
		"[2001:db8::1]/search": 11, "2001:db8::1/search": 11, "[2001:DB8:0::2]/": 12, "[fe80::1%25eth0]/": 13, "dot.test./": 14,
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, tt := range []struct {
		method, url string
		want        uint
	}{
		{"GET", "https://a.test/v2/status?verbose=1", 0}, {"", "https://a.test/v2/status", 0}, {"HEAD", "https://a.test/v2/status", 0},
		{"POST", "https://a.test/v2/status", 1}, {"GET", "https://a.test/v2/items/a%2Fb", 2}, {"POST", "https://a.test/v2/items/3", 5},
		{"POST", "https://a.test//v2/./items/3", 5}, {"GET", "https://BULK.test:8443/x", 9}, {"GET", "https://a.test/files", 7},
		{"GET", "https://a.test", 4}, {"GET", "https://a.test/other", 1},
		{"GET", "https://[2001:db8::1]:8443/search", 11}, {"GET", "https://[2001:db8::1]/search", 11}, {"GET", "https://[2001:0db8::1]/search", 11},
		{"GET", "https://[2001:db8::2]:1/x", 12}, {"GET", "https://[fe80::1%25eth0]:1/x", 13}, {"GET", "https://[2001:db8::3]/search", 1},
		{"GET", "https://dot.test/x", 14}, {"GET", "https://bulk.test.:8443/x", 9},
	} {
		u, _ := url.Parse(tt.url)
		if got := costs.Of(&http.Request{Method: tt.method, URL: u}); got != tt.want {
			t.Errorf("%s %s costs %d, want %d", tt.method, tt.url, got, tt.want)
		}
	}
}

func TestBadPatternsAreNamed(t *testing.T) {
	for pattern, table := range map[string]map[string]uint{
		`""`:                {"": 1},
		`"/a/{"`:            {"/a/{": 1},
		`"a.test:8443/"`:    {"a.test:8443/": 1},
		`"https://a.test/"`: {"https://a.test/": 1},
		`"[::1]:80/"`:       {"[::1]:80/": 1},
		`"status"`:          {"status": 1},
		`"/{y}/b"`:          {"/a/{x}": 1, "/{y}/b": 2},
	} {
		if _, err := budget.NewCosts(1, table); err == nil || !strings.Contains(err.Error(), "byPattern has the bad pattern "+pattern) {
			t.Errorf("%s: %v", pattern, err)
		}
	}
}
