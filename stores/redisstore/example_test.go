package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

// exampleServer stands in for your Redis.
func exampleServer() (addr string, stop func()) {
	server, err := miniredis.Run()
	if err != nil {
		panic(err)
	}
	return server.Addr(), server.Close
}

func ExampleStore() {
	addr, stop := exampleServer()
	defer stop()

	client := redis.NewClient(&redis.Options{Addr: addr})
	defer client.Close()
	limiter, err := window.New(redisstore.New(client), 100, time.Minute)
	if err != nil {
		panic(err)
	}

	d, _ := limiter.Allow(context.Background(), "tenant-7", 1)
	fmt.Println(d.Allowed, d.Remaining)
	// Output: true 99
}

func ExampleQuota() {
	addr, stop := exampleServer()
	defer stop()
	client := redis.NewClient(&redis.Options{Addr: addr})
	defer client.Close()

	quota := redisstore.NewQuota(client, "orders", func(o *redisstore.QuotaOptions) {
		o.MaxWait = 2 * time.Second
	})
	defer quota.Close()
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quota })

	err := retry.Run(context.Background(), r, func(ctx context.Context) error {
		fmt.Printf("attempt %d: the fleet has %d tokens\n", retry.Attempt(ctx), quota.Remaining())
		if retry.Attempt(ctx) == 1 {
			return errors.New("connection reset by peer")
		}
		return nil
	})
	fmt.Println(err)
	// Output:
	// attempt 1: the fleet has 500 tokens
	// attempt 2: the fleet has 486 tokens
	// <nil>
}
