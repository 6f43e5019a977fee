package storm

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/smithy-go/middleware"
	"github.com/hashicorp/go-retryablehttp"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/retrysql"
)

// This file has contenders that reach the simulated server through the library's adapters.

type attemptFunc = func(context.Context) error

// adapters returns retryquota under each of its adapters.
func adapters() []Contender {
	return []Contender{
		Ours(),
		through("retryhttp", overHTTP(inSeconds)),
		through("retrygrpc", overGRPC),
		through("retrysql", overSQL),
		through("Attach", overSDK),
	}
}

// through returns the contender that makes each call with adapter.
func through(name string, adapter func(context.Context, *retry.Standard, attemptFunc) error) Contender {
	return Contender{name, func(s Scenario) retryFunc {
		shared, seeded := retry.NewStandard(s.configure), s.options().Backoff
		return func(ctx context.Context, attempt attemptFunc) error {
			// The seeded backoff needs the simulator's own error, which a protocol does not carry.
			var latest error
			r := shared.With(func(o *retry.StandardOptions) {
				o.Backoff = retry.BackoffFunc(func(n int, _ error) (time.Duration, error) { return seeded.BackoffDelay(n, latest) })
			})
			return adapter(ctx, r, func(ctx context.Context) error {
				latest = attempt(ctx)
				return latest
			})
		}
	}}
}

// hintIn returns the wait that a failure names, or 0.
func hintIn(err error) time.Duration {
	var hinted interface{ RetryAfter() time.Duration }
	if errors.As(err, &hinted) {
		return hinted.RetryAfter()
	}
	return 0
}

// These write a wait as a value of Retry-After.
func inSeconds(wait time.Duration) string { return strconv.Itoa(int(math.Ceil(wait.Seconds()))) }
func asDate(wait time.Duration) string    { return time.Now().Add(wait).UTC().Format(http.TimeFormat) }

// An httpServer is the simulated server as an http.RoundTripper.
type httpServer struct {
	attempt    attemptFunc
	retryAfter func(time.Duration) string
}

func (s httpServer) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("{}"))}
	err := s.attempt(req.Context())
	switch {
	case errors.Is(err, ErrUnavailable):
		resp.StatusCode = http.StatusServiceUnavailable
	case errors.Is(err, ErrThrottled):
		resp.StatusCode = http.StatusTooManyRequests
	case err != nil:
		return nil, err
	}
	if hint := hintIn(err); hint > 0 {
		resp.Header.Set("Retry-After", s.retryAfter(hint))
	}
	return resp, nil
}

func get(ctx context.Context, transport http.RoundTripper) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/", nil)
	if err != nil {
		return err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return retryhttp.Check(resp)
}

func overHTTP(retryAfter func(time.Duration) string) func(context.Context, *retry.Standard, attemptFunc) error {
	return func(ctx context.Context, r *retry.Standard, attempt attemptFunc) error {
		return get(ctx, retryhttp.NewTransport(httpServer{attempt, retryAfter}, func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard { return r }
		}))
	}
}

// goRetryableHTTP is hashicorp's client with its defaults.
func goRetryableHTTP() Contender {
	return Contender{"go-retryablehttp", func(Scenario) retryFunc {
		return func(ctx context.Context, attempt attemptFunc) error {
			client := retryablehttp.NewClient()
			client.Logger, client.HTTPClient.Transport = nil, httpServer{attempt, inSeconds}
			return get(ctx, &retryablehttp.RoundTripper{Client: client})
		}
	}}
}

func overGRPC(ctx context.Context, r *retry.Standard, attempt attemptFunc) error {
	invoker := func(ctx context.Context, _ string, _, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
		err := attempt(ctx)
		var answer *status.Status
		switch {
		case errors.Is(err, ErrUnavailable):
			answer = status.New(codes.Unavailable, "")
		case errors.Is(err, ErrThrottled):
			answer = status.New(codes.ResourceExhausted, "")
		default:
			return status.FromContextError(err).Err()
		}
		if hint := hintIn(err); hint > 0 {
			answer, _ = answer.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(hint)})
		}
		return answer.Err()
	}
	return retrygrpc.UnaryClientInterceptor(r)(ctx, "/test.Service/Call", nil, nil, nil, invoker, retrygrpc.Repeatable())
}

type emptyTx struct{}

func (emptyTx) Commit(context.Context) error   { return nil }
func (emptyTx) Rollback(context.Context) error { return nil }

func overSQL(ctx context.Context, r *retry.Standard, attempt attemptFunc) error {
	begin := func(context.Context) (emptyTx, error) { return emptyTx{}, nil }
	return retrysql.TransactWith(ctx, r, begin, func(ctx context.Context, _ emptyTx) error { return attempt(ctx) })
}

// overSDK makes the call with a DynamoDB client. A step of its stack puts the simulator's error
// in the place of a success, since the SDK has no header for a long wait.
func overSDK(ctx context.Context, r *retry.Standard, attempt attemptFunc) error {
	var failure error
	succeeds := httpServer{attempt: func(ctx context.Context) error {
		failure = attempt(ctx)
		return ctx.Err()
	}}
	step := middleware.DeserializeMiddlewareFunc("Fail", func(ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler) (
		middleware.DeserializeOutput, middleware.Metadata, error,
	) {
		out, metadata, err := next.HandleDeserialize(ctx, in)
		return out, metadata, cmp.Or(err, failure)
	})
	db := dynamodb.New(dynamodb.Options{
		Region: "us-east-1", BaseEndpoint: aws.String("http://dynamodb.test"), Credentials: aws.AnonymousCredentials{},
		HTTPClient: &http.Client{Transport: succeeds}, Retryer: r,
	}, dynamodb.WithAPIOptions(r.Attach, func(stack *middleware.Stack) error { return stack.Deserialize.Add(step, middleware.Before) }))
	_, err := db.ListTables(ctx, nil)
	return err
}
