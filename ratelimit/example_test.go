package ratelimit_test

import (
	"context"
	"fmt"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
)

func ExampleTokenBucket() {
	bucket := ratelimit.NewTokenBucket(10)
	fmt.Println(bucket.Retrieve(7))
	fmt.Println(bucket.Retrieve(7))
	bucket.Refund(100)
	fmt.Println(bucket.Remaining())
	// Output:
	// 3 true
	// 3 false
	// 10
}

func ExampleTokenRateLimit() {
	quota := ratelimit.NewTokenRateLimit(20)
	release, _ := quota.GetToken(context.Background(), 14)

	_, err := quota.GetToken(context.Background(), 14)
	fmt.Println(err)

	_ = release() // the first retry succeeded
	fmt.Println(quota.Remaining())
	// Output:
	// retry quota exceeded, 6 available, 14 requested
	// 20
}

func ExampleElastic() {
	quota := ratelimit.NewElastic()
	for range 2000 { // calls that succeed
		_ = quota.AddTokens(1)
	}
	fmt.Println(quota.Remaining(), "of", quota.Capacity())
	// Output: 2500 of 2500
}

func ExampleElastic_maxWait() {
	quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) {
		o.Tokens, o.Trickle, o.MaxWait = 14, time.Millisecond, time.Minute
	})
	for range 2 { // the second waits for the trickle
		_, err := quota.GetToken(context.Background(), 14)
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// <nil>
}

func ExampleElastic_SetEnabled() {
	quota := ratelimit.NewElastic()
	quota.Resize(0)
	_, err := quota.GetToken(context.Background(), 14)
	fmt.Println(err)

	quota.SetEnabled(false)
	_, err = quota.GetToken(context.Background(), 14)
	fmt.Println(err)
	// Output:
	// retry quota exceeded, 0 available, 14 requested
	// <nil>
}
