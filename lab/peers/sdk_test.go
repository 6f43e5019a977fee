package peers

import (
	"net/http"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
)

// listTables is a whole DynamoDB call, over a stub.
func listTables(optFns ...func(*dynamodb.Options)) op {
	db := dynamodb.NewFromConfig(aws.Config{
		Region:      "us-east-1",
		Credentials: credentials.NewStaticCredentialsProvider("AKIDEXAMPLE", "dummy", ""),
		HTTPClient: smithyhttp.ClientDoFunc(func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody}, nil
		}),
	}, optFns...)
	return func(int) bool {
		_, err := db.ListTables(ctx, nil)
		return err == nil
	}
}

func attach(o *dynamodb.Options) {
	r := retry.NewStandard()
	o.Retryer = r
	o.APIOptions = append(o.APIOptions, r.Attach)
}

func BenchmarkDynamoDB(b *testing.B) {
	measure(b, "ours", func(*testing.B) op { return listTables(attach) })
	measure(b, "aws", func(*testing.B) op { return listTables() })
}
