package memcachestore_test

import (
	"context"
	"fmt"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/stores/memcachestore"
	"github.com/retryquota/retryquota/window"
)

func ExampleStore() {
	client := memcache.New("localhost:11211")
	client.MaxIdleConns = 20
	limiter, err := window.New(memcachestore.New(client), 100, time.Minute)
	if err != nil {
		panic(err)
	}

	d, _ := limiter.Allow(context.Background(), "tenant-7", 1)
	fmt.Println(d.Allowed, d.Remaining)
}
