package peers

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync"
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

func BenchmarkHTTP1Loopback(b *testing.B) { benchmarkLoopback(b, false) }
func BenchmarkHTTP2Loopback(b *testing.B) { benchmarkLoopback(b, true) }

// A wrapper is a base that adds a header to a copy of each request, as those for authentication and tracing do.
type wrapper struct{ http.RoundTripper }

func (w wrapper) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("Authorization", "Bearer token")
	return w.RoundTripper.RoundTrip(req)
}

// benchmarkLoopback times a whole GET with TLS, the server's work included.
func benchmarkLoopback(b *testing.B, http2 bool) {
	const reply = `{"items":[]}`
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, reply) }))
	server.EnableHTTP2 = http2
	server.Config.ErrorLog = log.New(io.Discard, "", 0) // it would report the spare connections of HTTP/2
	server.StartTLS()
	defer server.Close()
	pool := server.Client().Transport.(*http.Transport)
	pool.MaxIdleConnsPerHost, pool.MaxConnsPerHost = 64, 64 // the libraries share it, so that no run pays for the handshakes

	req := must(http.NewRequestWithContext(ctx, http.MethodGet, server.URL+"/v2/items?page=2", nil))
	req.Header.Set("Accept", "application/json")
	over := func(t http.RoundTripper) func(*testing.B) op {
		client := &http.Client{Transport: t}
		get := func(int) bool {
			resp, err := client.Do(req)
			if err != nil {
				return false
			}
			defer resp.Body.Close()
			n, err := io.Copy(io.Discard, resp.Body)
			return err == nil && n == int64(len(reply))
		}
		var warmUp sync.WaitGroup
		for range 64 {
			warmUp.Go(func() { repeat(get)(3) })
		}
		warmUp.Wait()
		return func(*testing.B) op { return get }
	}
	hashicorp := retryablehttp.NewClient()
	hashicorp.Logger, hashicorp.HTTPClient = nil, &http.Client{Transport: wrapper{pool}}

	measure(b, "ours", over(retryhttp.NewTransport(wrapper{pool})))
	measure(b, "go-retryablehttp", over(&retryablehttp.RoundTripper{Client: hashicorp}))
}
