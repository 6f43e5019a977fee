package window_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/window"
)

// A window in front of an HTTP client: two requests an hour to each host.
func Example() {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()

	limiter, err := window.New(window.NewMemoryStore(), 2, time.Hour)
	if err != nil {
		panic(err)
	}
	client := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) {
		o.Admit = func(req *http.Request) error { return limiter.Wait(req.Context(), req.URL.Host, 1) }
	})}

	for range 3 {
		resp, err := client.Get(server.URL)
		if err == nil {
			resp.Body.Close()
		}
		fmt.Println("refused:", errors.As(err, new(budget.ExhaustedError)))
	}
	// Output:
	// refused: false
	// refused: false
	// refused: true
}

func ExampleLimiter_Allow() {
	limiter, err := window.New(window.NewMemoryStore(), 10, time.Minute)
	if err != nil {
		panic(err)
	}
	for _, tenant := range []string{"acme", "acme", "globex"} {
		d, _ := limiter.Allow(context.Background(), tenant, 6)
		fmt.Println(tenant, d.Allowed, d.Remaining)
	}
	// Output:
	// acme true 4
	// acme false 4
	// globex true 4
}

// cache is a Store on a cache whose atomic update is a lock. A real one would also
// expire each value after req.TTL().
type cache struct {
	mu     sync.Mutex
	values map[string][]byte
}

func (c *cache) Take(_ context.Context, req window.Request) (window.Decision, error) {
	key := fmt.Sprintf("%d %t %s", req.Per, req.Weighted, req.Key)
	c.mu.Lock()
	defer c.mu.Unlock()

	var counts window.Counts
	if value, ok := c.values[key]; ok && counts.UnmarshalText(value) != nil {
		return window.Decision{}, window.ErrForeignData
	}
	d := counts.Take(req, time.Now())
	if d.Allowed {
		c.values[key], _ = counts.MarshalText()
	}
	return d, nil
}

// A Store of your own.
func ExampleCounts() {
	limiter, err := window.New(&cache{values: map[string][]byte{}}, 1, time.Hour)
	if err != nil {
		panic(err)
	}
	for range 2 {
		err := limiter.Do(context.Background(), "report", func(context.Context) error { return nil })
		fmt.Println("ran:", err == nil)
	}
	// Output:
	// ran: true
	// ran: false
}
