package replica

import (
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
	full  = flag.Bool("full", false, "run each world at full length, beside other clients, and print a table")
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

// A client is set up for one run of a world, against the service at url.
type client func(w *world, url string) call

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

func ours(optFns ...func(*retry.StandardOptions)) client {
	return func(w *world, url string) call {
		var base http.RoundTripper
		if w.base != nil {
			base = w.base()
		}
		return calling(retrying(base, optFns...), w.post, url)
	}
}

func hashicorp(w *world, url string) call {
	c := retryablehttp.NewClient()
	c.Logger, c.HTTPClient.Transport.(*http.Transport).TLSClientConfig = nil, trusting.Clone()
	if w.base != nil {
		c.HTTPClient.Transport = w.base()
	}
	return calling(c.StandardClient(), w.post, url)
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
func stockAWS(_ *world, url string) call { return dynamo(url, func(*dynamodb.Options) {}) }

func attached(optFns ...func(*retry.StandardOptions)) client {
	return func(_ *world, url string) call {
		r := retry.NewStandard(optFns...)
		return dynamo(url, func(o *dynamodb.Options) { o.Retryer, o.APIOptions = r, append(o.APIOptions, r.Attach) })
	}
}

func dynamo(url string, change func(*dynamodb.Options)) call {
	c := dynamodb.New(dynamodb.Options{
		Region: "us-east-1", BaseEndpoint: aws.String(url), Credentials: credentials.NewStaticCredentialsProvider("id", "secret", ""),
		HTTPClient: awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) { t.TLSClientConfig = trusting.Clone() }),
	}, change)
	return func(ctx context.Context) bool {
		_, err := c.ListTables(ctx, &dynamodb.ListTablesInput{})
		return err == nil
	}
}
