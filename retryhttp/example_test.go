package retryhttp_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func ExampleNewTransport() {
	requests := 0
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests++; requests < 3 {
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
	// Output: 200 OK after 3 requests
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
