package retryhttp_test

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func visit(t *testing.T, transport http.RoundTripper, url string) retry.Reason {
	req, _ := http.NewRequestWithContext(t.Context(), "GET", url, nil)
	return reasonOf(send(&http.Client{Transport: transport}, req).err)
}

func TestHostSpellings(t *testing.T) {
	var hosts []string
	transport := retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: 200}, nil
	}), func(o *retryhttp.Options) {
		o.Retryer = func(host string) *retry.Standard { hosts = append(hosts, host); return nil }
	})
	for _, url := range []string{
		"https://A.test", "https://a.test", "https://a.test:443", "HTTPS://ann:pw@a.test./x", "https://a.test:",
		"https://a.test:8443", "http://b.test:80", "http://b.test", "http://[::1]:80", "http://[::1]", "http://[::1]:81",
	} {
		visit(t, transport, url)
	}
	if want := []string{"a.test", "a.test:8443", "b.test", "[::1]", "[::1]:81"}; !slices.Equal(hosts, want) {
		t.Errorf("retryers were made for %q, want %q", hosts, want)
	}
}

func TestRetryersCanBeListedWhileOneIsMade(t *testing.T) {
	var transport *retryhttp.Transport
	keys := func() []string { return slices.Sorted(maps.Keys(maps.Collect(transport.Retryers()))) }
	var seen [][]string
	transport = retryhttp.NewTransport(&stubTransport{statuses: []int{200, 200}}, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			seen = append(seen, keys())
			return retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 7 })
		}
	})
	visit(t, transport, "http://b.test")
	visit(t, transport, "http://a.test")
	if got := fmt.Sprint(seen, keys()); got != "[[] [b.test]] [a.test b.test]" {
		t.Error(got)
	}
	for key, retryer := range transport.Retryers() {
		if key != "a.test" || retryer.MaxAttempts() != 7 {
			t.Errorf("the first is %s, with %d attempts", key, retryer.MaxAttempts())
		}
		break
	}
}

func TestPanicInRetryerBreaksOneCall(t *testing.T) {
	transport := retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: 200}, nil
	}), func(o *retryhttp.Options) { o.Retryer = func(string) *retry.Standard { panic("boom") } })
	for _, want := range []any{"boom", nil} {
		func() {
			defer func() {
				if got := recover(); got != want {
					t.Errorf("recovered %v, want %v", got, want)
				}
			}()
			visit(t, transport, "http://a.test")
		}()
	}
}

func TestCrawlKeepsMemoryBoundedAndFailingHostsDrained(t *testing.T) {
	for crawled, hosts := range map[int]int{200: 30_000, 503: 10_000} { // a host that fails takes three requests
		synctest.Test(t, func(t *testing.T) {
			transport := retryhttp.NewTransport(roundTripFunc(func(r *http.Request) (*http.Response, error) {
				if r.URL.Host == "down.test" {
					return &http.Response{StatusCode: 503}, nil
				}
				return &http.Response{StatusCode: crawled}, nil
			}), func(o *retryhttp.Options) {
				o.Retryer = func(string) *retry.Standard { return retry.NewStandard(noBackoff) }
			})
			for visit(t, transport, "http://down.test") != retry.QuotaExceeded {
			}
			before := testheap.Live()
			for i := range hosts {
				visit(t, transport, fmt.Sprintf("http://host%d.test", i))
			}
			if grown := testheap.Live() - before; grown > 8<<20 {
				t.Errorf("the heap grew by %d bytes", grown)
			}
			if got := visit(t, transport, "http://down.test"); got != retry.QuotaExceeded {
				t.Errorf("after a crawl of hosts that answer %d, the failing host stops for %v", crawled, got)
			}
		})
	}
}
