package retryquota_test

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

func TestOutageMakesNoStorm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard()
		var (
			wg                sync.WaitGroup
			attempts, refused atomic.Int64
		)
		for range 1000 {
			wg.Go(func() {
				var last error
				_, err := retry.Do(t.Context(), r, func(context.Context) (int, error) {
					attempts.Add(1)
					time.Sleep(10 * time.Millisecond)
					last = errors.New("connection reset")
					return 0, last
				})
				if errors.As(err, new(retryquota.QuotaExceededError)) {
					refused.Add(1)
				}
				if !errors.Is(err, last) {
					t.Errorf("%v does not match the call's own last failure", err)
				}
			})
		}
		wg.Wait()
		// The quota pays for at most 35 retries, and some are spent on finding out whether the dependency is back.
		if n := attempts.Load(); n > 1035 || n == 1000 {
			t.Errorf("%d attempts", n)
		}
		if refused.Load() < 1000-35/2 {
			t.Errorf("%d refusals", refused.Load())
		}
	})
}

func TestMustFinishJobOutlastsThrottling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			o.MaxAttempts = math.MaxInt
			o.RateLimiter = ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = math.MaxInt64 })
		})
		var (
			wg              sync.WaitGroup
			done, throttled atomic.Int64
			start           = time.Now()
		)
		for range 200 {
			wg.Go(func() {
				for range 10 {
					_, err := retry.Do(t.Context(), r, func(context.Context) (int, error) {
						time.Sleep(10 * time.Millisecond)
						if time.Since(start) < time.Minute {
							throttled.Add(1)
							return 0, retry.Mark(errors.New("slow down"), retry.Throttle)
						}
						return 0, nil
					})
					if err == nil {
						done.Add(1)
					}
				}
			})
		}
		wg.Wait()
		// 200 first attempts, and the retries that 500 tokens and a minute's trickle buy.
		if done.Load() != 2000 || time.Since(start) > 2*time.Minute {
			t.Errorf("%d calls done in %v", done.Load(), time.Since(start))
		}
		if throttled.Load() > 200+560/5 {
			t.Errorf("%d throttled attempts", throttled.Load())
		}
	})
}

func TestQuotaExceededError(t *testing.T) {
	err := retryquota.QuotaExceededError{Available: 3, Requested: 14}
	if got := err.Error(); got != "retry quota exceeded, 3 available, 14 requested" || err.RetryableError() {
		t.Errorf("%q, retryable %v", got, err.RetryableError())
	}
	type QuotaExceededError struct{ Available, Requested uint }
	for _, target := range []any{new(QuotaExceededError), nil, 7} {
		if err.As(target) {
			t.Errorf("As filled in a %T, which is not the AWS SDK's type", target)
		}
	}
}
