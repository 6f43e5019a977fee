package replica

import (
	"cmp"
	"context"
	"crypto/tls"
	"flag"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

var (
	full  = flag.Bool("full", false, "run each world at full length and on real sockets, beside other clients, and print a table")
	alone = flag.Bool("alone", false, "with -full, run only the clients that have goals, one at a time")
)

// trusting accepts the certificate that all of httptest's servers have.
var trusting *tls.Config

func TestMain(m *testing.M) {
	server := httptest.NewTLSServer(nil)
	trusting = server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	server.Close()
	http.DefaultTransport.(*http.Transport).TLSClientConfig = trusting.Clone() // for NewTransport(nil)
	m.Run()
}

// A call reports whether it succeeded.
type call func(context.Context) bool

// A client is set up for one run of a world, against s.
type client func(w *world, s *service) call

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func pool(idle int) *http.Transport {
	return &http.Transport{TLSClientConfig: trusting.Clone(), ForceAttemptHTTP2: true, MaxIdleConnsPerHost: idle}
}

// cloning is a base that sends a copy of each request, as those of oauth2 and OpenTelemetry do.
func cloning(base http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) { return base.RoundTrip(req.Clone(req.Context())) })
}

func retrying(base http.RoundTripper, optFns ...func(*retry.StandardOptions)) *http.Client {
	return &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return retry.NewStandard(optFns...) }
	})}
}

func keepConnections(o *retry.StandardOptions) { o.KeepConnections = true }

// base returns the world's base for a client of s, or nil if the client is to use its own.
func (w *world) base(s *service) http.RoundTripper {
	if w.idle == 0 && s.connect == nil {
		return nil
	}
	base := pool(cmp.Or(w.idle, 100)) // that is what NewTransport(nil) has
	s.configure(base)
	if w.clones {
		return cloning(base)
	}
	return base
}

func ours(optFns ...func(*retry.StandardOptions)) client {
	return func(w *world, s *service) call { return calling(retrying(w.base(s), optFns...), w.post, s.URL) }
}

func hashicorp(w *world, s *service) call {
	c := retryablehttp.NewClient()
	c.Logger = nil
	s.configure(c.HTTPClient.Transport.(*http.Transport))
	if base := w.base(s); base != nil {
		c.HTTPClient.Transport = base
	}
	return calling(c.StandardClient(), w.post, s.URL)
}

func calling(c *http.Client, post bool, url string) call {
	return func(ctx context.Context) bool {
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if post {
			req, _ = http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("an order"))
		}
		resp, err := c.Do(req)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		_, err = io.Copy(io.Discard, resp.Body)
		return err == nil && resp.StatusCode == http.StatusOK
	}
}

// stockAWS is DynamoDB's client, with its own retryer and its own pool.
func stockAWS(_ *world, s *service) call { return dynamo(s, func(*dynamodb.Options) {}) }

func attached(optFns ...func(*retry.StandardOptions)) client {
	return func(_ *world, s *service) call {
		r := retry.NewStandard(optFns...)
		return dynamo(s, func(o *dynamodb.Options) { o.Retryer, o.APIOptions = r, append(o.APIOptions, r.Attach) })
	}
}

func dynamo(s *service, change func(*dynamodb.Options)) call {
	c := dynamodb.New(dynamodb.Options{
		Region: "us-east-1", BaseEndpoint: aws.String(s.URL), Credentials: credentials.NewStaticCredentialsProvider("id", "secret", ""),
		HTTPClient: awshttp.NewBuildableClient().WithTransportOptions(s.configure),
	}, change)
	return func(ctx context.Context) bool {
		_, err := c.ListTables(ctx, &dynamodb.ListTablesInput{})
		return err == nil
	}
}
