package peers

import (
	"net/http"
	"testing"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
)

// A vendorError has the fields of the errors of OpenAI's and Anthropic's SDKs.
type vendorError struct {
	StatusCode int
	Request    *http.Request
	Response   *http.Response
}

func (*vendorError) Error() string { return "503 Service Unavailable" }

// BenchmarkClassify compares a 503 that is known by a field with one that is known by the AWS
// SDK's methods. Classify reads both.
func BenchmarkClassify(b *testing.B) {
	req := &http.Request{Header: http.Header{"Accept": {"application/json"}, "X-Stainless-Retry-Count": {"0"}}}
	resp := &http.Response{StatusCode: http.StatusServiceUnavailable, Request: req, Header: http.Header{
		"Content-Type": {"application/json"}, "Date": {"Mon, 02 Jan 2006 15:04:05 GMT"}, "Retry-After": {"1"}, "X-Request-Id": {"request"},
	}}
	classifying := func(err error) func(*testing.B) op {
		return func(*testing.B) op { return func(int) bool { return retry.Classify(err) == retry.Transient } }
	}
	measure(b, "ours", classifying(&vendorError{resp.StatusCode, req, resp}))
	measure(b, "aws-503", classifying(&smithy.OperationError{Err: &awshttp.ResponseError{ResponseError: &smithyhttp.ResponseError{
		Response: &smithyhttp.Response{Response: resp},
		Err:      &smithy.GenericAPIError{Code: "ServiceUnavailable"},
	}}}))
}
