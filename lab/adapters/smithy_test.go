package adapters

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
)

// smithyServer returns an HTTP client that reaches s, and an API option with a step that gives
// the failed replies their errors. smithy-go would call any error of the client a network fault.
func smithyServer(s *server) (smithyhttp.ClientDoFunc, func(*middleware.Stack) error) {
	var latest reply
	client := func(req *http.Request) (*http.Response, error) {
		latest = s.serve(req.Context())
		if latest.err != nil && req.Context().Err() != nil {
			return nil, latest.err
		}
		return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("{}"))}, nil
	}
	step := middleware.DeserializeMiddlewareFunc("Reply", func(ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler) (
		out middleware.DeserializeOutput, metadata middleware.Metadata, err error,
	) {
		out, metadata, err = next.HandleDeserialize(ctx, in)
		if err == nil {
			err = latest.asError()
		}
		return out, metadata, err
	})
	return client, func(stack *middleware.Stack) error { return stack.Deserialize.Add(step, middleware.Before) }
}

func TestSDK(t *testing.T) {
	check(t, "SDK", func(ctx context.Context, _ *testing.T, r *retry.Standard, s *server) error {
		client, option := smithyServer(s)
		db := dynamodb.New(dynamodb.Options{
			Region: "us-east-1", BaseEndpoint: aws.String("http://dynamodb.test"), Credentials: aws.AnonymousCredentials{},
			HTTPClient: client, Retryer: r,
		}, dynamodb.WithAPIOptions(r.Attach, option))
		_, err := db.ListTables(ctx, nil)
		return err
	})
}

func TestSmithy(t *testing.T) {
	check(t, "smithy", func(ctx context.Context, t *testing.T, r *retry.Standard, s *server) error {
		client, option := smithyServer(s)
		stack := middleware.NewStack("Get", smithyhttp.NewStackRequest)
		for _, option := range []func(*middleware.Stack) error{option, r.Attach} {
			if err := option(stack); err != nil {
				t.Fatal(err)
			}
		}
		_, _, err := middleware.DecorateHandler(smithyhttp.NewClientHandlerWithOptions(client), stack).Handle(ctx, nil)
		return err
	})
}
