package peers

import (
	"net/http"
	"testing"

	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/retryquota/retryquota/retryhttp"
)

// stub answers at no cost, so that all that is timed is the transport above it.
type stub struct{ resp *http.Response }

func (s stub) RoundTrip(*http.Request) (*http.Response, error) { return s.resp, nil }

func BenchmarkHTTP(b *testing.B) {
	req := must(http.NewRequestWithContext(ctx, http.MethodGet, "https://api.example.com/v2/items?page=2", nil))
	req.Header.Set("Accept", "application/json")
	base := stub{&http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Header: http.Header{}, Request: req}}
	over := func(t http.RoundTripper) func(*testing.B) op {
		return func(*testing.B) op {
			return func(int) bool { resp, err := t.RoundTrip(req); return err == nil && resp.StatusCode == http.StatusOK }
		}
	}
	hashicorp := retryablehttp.NewClient()
	hashicorp.Logger, hashicorp.HTTPClient = nil, &http.Client{Transport: base}

	measure(b, "ours", over(retryhttp.NewTransport(base)))
	measure(b, "go-retryablehttp", over(&retryablehttp.RoundTripper{Client: hashicorp}))
	measure(b, "failsafehttp", over(failsafehttp.NewRoundTripper(base, failsafehttp.NewRetryPolicyBuilder().Build())))
}
