package peers

import (
	"crypto/tls"
	"io"
	"net/http"
	"testing"

	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/retryquota/retryquota/retryhttp"
)

// stub answers at next to no cost, so that what is timed is the transport above it.
type stub struct{ header http.Header }

func (s stub) RoundTrip(req *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Header: s.header, Body: stubBody{}, Request: req}, nil
}

// A stubBody is not http.NoBody, which a transport could pass on with less work.
type stubBody struct{}

func (stubBody) Read([]byte) (int, error) { return 0, io.EOF }
func (stubBody) Close() error             { return nil }

// BenchmarkHTTP's base is an *http.Transport, as most are, which hands each request to the stub.
func BenchmarkHTTP(b *testing.B) {
	base := &http.Transport{TLSNextProto: map[string]func(string, *tls.Conn) http.RoundTripper{}} // HTTP/2 would claim "https"
	base.RegisterProtocol("https", stub{http.Header{}})
	benchmarkHTTP(b, base)
}

// BenchmarkHTTPWrapper's base is of an unknown type, so each attempt needs its own context and headers.
func BenchmarkHTTPWrapper(b *testing.B) { benchmarkHTTP(b, stub{http.Header{}}) }

func benchmarkHTTP(b *testing.B, base http.RoundTripper) {
	req := must(http.NewRequestWithContext(ctx, http.MethodGet, "https://api.example.com/v2/items?page=2", nil))
	req.Header.Set("Accept", "application/json")
	over := func(t http.RoundTripper) func(*testing.B) op {
		return func(*testing.B) op {
			return func(int) bool {
				resp, err := t.RoundTrip(req)
				return err == nil && resp.StatusCode == http.StatusOK && resp.Body.Close() == nil
			}
		}
	}
	hashicorp := retryablehttp.NewClient()
	hashicorp.Logger, hashicorp.HTTPClient = nil, &http.Client{Transport: base}

	measure(b, "ours", over(retryhttp.NewTransport(base)))
	measure(b, "go-retryablehttp", over(&retryablehttp.RoundTripper{Client: hashicorp}))
	measure(b, "failsafehttp", over(failsafehttp.NewRoundTripper(base, failsafehttp.NewRetryPolicyBuilder().Build())))
}
