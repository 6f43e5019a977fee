package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A batch job slows down to the server's limit, and loses nothing.
func ExampleStandardOptions_adaptive() {
	// The server takes 10 uploads at a time, and throttles the rest.
	slots := make(chan struct{}, 10)
	upload := func(context.Context) (string, error) {
		select {
		case slots <- struct{}{}:
			time.Sleep(20 * time.Millisecond)
			<-slots
			return "stored", nil
		default:
			return "", retry.Mark(errors.New("slow down"), retry.Throttle)
		}
	}

	r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })

	errs := make([]error, 200)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { _, errs[i] = retry.Do(context.Background(), r, upload) })
	}
	wg.Wait()
	fmt.Println("errors:", errors.Join(errs...))
	// Output: errors: <nil>
}

// A job that must finish waits out failures of any length, until its context ends.
func ExampleStandardOptions_mustFinish() {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Adaptive = true
		o.MaxAttempts, o.MaxHint = math.MaxInt, math.MaxInt64
		o.RateLimiter = ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = math.MaxInt64 })
	})

	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	attempts := 0
	_, err := retry.Do(ctx, r, func(context.Context) (string, error) {
		attempts++
		if attempts <= 3 {
			return "", retry.Mark(errors.New("unavailable"), retry.Transient)
		}
		return "stored", nil
	})
	fmt.Println(attempts, "attempts; error:", err)
	// Output: 4 attempts; error: <nil>
}
