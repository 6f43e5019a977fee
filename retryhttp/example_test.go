package retryhttp_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func ExampleNewTransport() {
	requests := 0
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests++
		if requests == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()

	client := &http.Client{Transport: retryhttp.NewTransport(nil)}
	resp, err := client.Get(server.URL)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status, "after", requests, "requests")
	// Output: 200 OK after 2 requests
}

func ExampleStopped() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusBadGateway)
	}))
	defer server.Close()

	client := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) { o.Name, o.MaxAttempts = "catalog", 2 })
		}
	})}
	resp, err := client.Get(server.URL)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(retryhttp.Stopped(resp))
	// Output: the server answered 502 Bad Gateway; gave up on "catalog" after 2 attempts
}

// A health page can show what the transport knows of each host.
func ExampleTransport_Retryers() {
	transport := retryhttp.NewTransport(&stubTransport{statuses: []int{200, 200}})
	client := &http.Client{Transport: transport}
	for _, url := range []string{"https://prices.test", "https://catalog.test"} {
		resp, err := client.Get(url)
		if err != nil {
			panic(err)
		}
		resp.Body.Close()
	}

	for host, retryer := range transport.Retryers() {
		fmt.Println(host, "is down:", retryer.Status().Down)
	}
	// Output:
	// catalog.test is down: false
	// prices.test is down: false
}

func ExampleCheck() {
	fmt.Println(retryhttp.Check(&http.Response{StatusCode: http.StatusNotFound}))
	err := retryhttp.Check(&http.Response{StatusCode: http.StatusForbidden, Header: http.Header{"Retry-After": {"5"}}})
	fmt.Println(retry.Classify(err), "-", err)
	// Output:
	// <nil>
	// throttle - the server answered 403 Forbidden
}

func ExampleWithOptions() {
	client := &http.Client{Transport: retryhttp.NewTransport(&stubTransport{statuses: []int{503, 200}})}

	ctx := retryhttp.WithOptions(context.Background(), func(o *retry.StandardOptions) { o.MaxAttempts = 1 })
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/health", nil)
	resp, err := client.Do(req)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(retryhttp.Stopped(resp))
	// Output: the server answered 503 Service Unavailable; gave up on "api.test" after 1 attempt
}

// Here each service behind a gateway has a quota of its own, and one POST is vouched for.
func ExampleOptions() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusBadGateway)
	}))
	defer server.Close()

	client := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) {
		o.Key = func(req *http.Request) string {
			service, _, _ := strings.Cut(strings.TrimPrefix(req.URL.Path, "/"), "/")
			return service
		}
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 2 })
		}
	})}
	req, _ := http.NewRequest(http.MethodPost, server.URL+"/prices/quote", strings.NewReader("3 apples"))
	req.Header["Idempotency-Key"] = nil
	resp, err := client.Do(req)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(retryhttp.Stopped(resp))
	// Output: the server answered 502 Bad Gateway; gave up on "prices" after 2 attempts
}

// A calls B, which calls C. Only B retries, so C gets three requests and not nine.
func ExampleHandler() {
	client := &http.Client{Transport: retryhttp.NewTransport(nil)}
	var requests atomic.Int64
	c := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer c.Close()

	b := httptest.NewServer(retryhttp.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// B may hold its last attempt for half of this time, so it answers before A loses patience.
		ctx, cancel := context.WithTimeout(r.Context(), 800*time.Millisecond)
		defer cancel()
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, c.URL, nil)
		resp, err := client.Do(req)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer resp.Body.Close()
		w.WriteHeader(resp.StatusCode)
	})))
	defer b.Close()

	resp, err := client.Get(b.URL)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.StatusCode, resp.Header.Get("X-Should-Retry"), requests.Load())
	// Output: 503 false 3
}

func ExampleRetryAfter() {
	fmt.Println(retryhttp.RetryAfter(http.Header{"Retry-After": {"90"}}))
	// Output: 1m30s true
}

// stubTransport answers with each status in turn.
type stubTransport struct{ statuses []int }

func (s *stubTransport) RoundTrip(*http.Request) (*http.Response, error) {
	status := s.statuses[0]
	s.statuses = s.statuses[1:]
	return &http.Response{StatusCode: status, Header: http.Header{"Retry-After": {"30"}}, Body: http.NoBody}, nil
}

// How to test a client that retries: under synctest, its waits take no real time.
func TestClientWaitsOutAThrottle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stub := &stubTransport{statuses: []int{429, 200}}
		client := &http.Client{Transport: retryhttp.NewTransport(stub)}
		start := time.Now()
		resp, err := client.Get("http://api.test/")
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if waited := time.Since(start); resp.StatusCode != 200 || waited < 30*time.Second {
			t.Errorf("got %d after %v", resp.StatusCode, waited)
		}
	})
}
