package sdk

import (
	"context"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// direct returns a config whose clients call handler without a network, as a fake clock needs.
func direct(handler http.Handler, r aws.Retryer, options ...func(*middleware.Stack) error) aws.Config {
	cfg := aws.Config{
		Region: "us-east-1", BaseEndpoint: aws.String("http://127.0.0.1"), APIOptions: options,
		Credentials: credentials.NewStaticCredentialsProvider("AKIDEXAMPLE", "dummy", ""),
		HTTPClient: smithyhttp.ClientDoFunc(func(req *http.Request) (*http.Response, error) {
			if req.Body == nil {
				req.Body = http.NoBody
			}
			w := httptest.NewRecorder()
			handler.ServeHTTP(w, req)
			if err := req.Context().Err(); err != nil {
				return nil, err
			}
			return w.Result(), nil
		}),
	}
	if r != nil {
		cfg.Retryer = func() aws.Retryer { return r }
	}
	return cfg
}

// scripted is a service for direct.
func scripted(script ...reply) *service { return &service{script: script, header: http.Header{}} }

// slow is a handler that takes d before next answers.
func slow(d time.Duration, next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(d):
			next.ServeHTTP(w, r)
		case <-r.Context().Done():
		}
	}
}

// afterEachAttempt is an API option that lets change replace the error of each attempt.
func afterEachAttempt(change func(error) error) func(*middleware.Stack) error {
	return func(stack *middleware.Stack) error {
		return stack.Finalize.Add(middleware.FinalizeMiddlewareFunc("Change", func(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
			middleware.FinalizeOutput, middleware.Metadata, error,
		) {
			out, metadata, err := next.HandleFinalize(ctx, in)
			return out, metadata, change(err)
		}), middleware.After)
	}
}
