package budget_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/retryhttp"
)

// A budget in front of an HTTP client, with a status line and a visible refusal.
func Example() {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	clock := budget.NewManualClock(time.Now()) // only so that the output is exact

	limit, err := budget.New(func(o *budget.Options) { o.Capacity, o.Clock = 10, clock })
	if err != nil {
		panic(err)
	}
	costs, err := budget.NewCosts(1, map[string]uint{"GET /v2/search": 6})
	if err != nil {
		panic(err)
	}
	client := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) {
		o.Admit = func(req *http.Request) error { return limit.TryConsume(costs.Of(req)) }
	})}

	for _, path := range []string{"/v2/status", "/v2/search", "/v2/search"} {
		resp, err := client.Get(server.URL + path)
		var exhausted budget.ExhaustedError
		if errors.As(err, &exhausted) {
			fmt.Println(path, exhausted)
		} else if err == nil {
			resp.Body.Close()
			fmt.Println(path, limit.Snapshot())
		}
	}
	// Output:
	// /v2/status rate:9/10
	// /v2/search rate:3/10
	// /v2/search rate: exhausted, retry in 3s
}

func ExampleBudget_Wait() {
	limit, err := budget.New(func(o *budget.Options) { o.Capacity, o.PerSecond = 1, 200 })
	if err != nil {
		panic(err)
	}
	for range 2 { // the second waits 5 ms
		fmt.Println(limit.Wait(context.Background(), 1))
	}
	// Output:
	// <nil>
	// <nil>
}

func ExampleBucket() {
	bucket := budget.NewBucket(5, 1, 200) // a token every 200 ticks
	fmt.Println(bucket.TryAcquire(0, 5))
	fmt.Println(bucket.TryAcquireOne(160))
	fmt.Println(bucket.RetryAfter(160, 1))
	// Output:
	// true
	// false
	// 40 true
}

// A Bucket in front of an HTTP client that only one goroutine uses.
func ExampleBucket_admit() {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()

	bucket, start := budget.NewBucket(1, 1, uint64(time.Hour)), time.Now()
	client := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) {
		o.Admit = func(*http.Request) error {
			now := uint64(time.Since(start))
			if bucket.TryAcquireOne(now) {
				return nil
			}
			wait, _ := bucket.RetryAfter(now, 1)
			return budget.ExhaustedError{RetryAfter: time.Duration(wait)}
		}
	})}
	for range 2 {
		resp, err := client.Get(server.URL)
		if err == nil {
			resp.Body.Close()
		}
		fmt.Println("refused:", errors.As(err, new(budget.ExhaustedError)))
	}
	// Output:
	// refused: false
	// refused: true
}
