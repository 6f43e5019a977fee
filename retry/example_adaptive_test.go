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

// However many goroutines call, the dependency sees at most three requests at a time.
func ExampleStandardOptions_maxInFlight() {
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxInFlight = 3 })

	answer := make(chan struct{})
	var wg sync.WaitGroup
	for range 10 {
		wg.Go(func() {
			_ = retry.Run(context.Background(), r, func(context.Context) error {
				<-answer
				return nil
			})
		})
	}
	for r.Status().Waiting < 7 {
		time.Sleep(time.Millisecond)
	}
	fmt.Println("limit:", r.Status().Limit, "waiting:", r.Status().Waiting)
	close(answer)
	wg.Wait()
	// Output: limit: 3 waiting: 7
}

// A loop of your own gives its slot back however it is left.
func ExampleCall_Abandon() {
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxInFlight = 1 })
	get := func(context.Context, string) error { return nil }
	fetch := func(ctx context.Context, key string) error {
		call := r.Begin(ctx)
		defer call.Abandon()
		for call.Wait() == nil {
			if key == "" {
				return errors.New("no key")
			}
			if again, _ := call.Decide(get(call.Context(), key), retry.ReplaySafe); !again {
				break
			}
		}
		return call.Wait() // the call's error, or nil
	}
	fmt.Println(fetch(context.Background(), ""))
	fmt.Println(fetch(context.Background(), "a"))
	// Output:
	// no key
	// <nil>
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
