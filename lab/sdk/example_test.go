package sdk

import (
	"context"
	"fmt"
	"net/http/httptest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// flakyDynamoDB answers 503 once, and then 200.
func flakyDynamoDB() (cfg aws.Config, stop func()) {
	s := &service{script: []reply{busy, ok}}
	s.Server = httptest.NewServer(s)
	return s.config(nil), s.Close
}

// The SDK's retryer, with the elastic quota.
func Example_limiter() {
	cfg, stop := flakyDynamoDB()
	defer stop()

	db := dynamodb.NewFromConfig(cfg, func(o *dynamodb.Options) {
		o.Retryer = awsretry.NewStandard(func(o *awsretry.StandardOptions) {
			o.RateLimiter = ratelimit.NewElastic()
		})
	})

	_, err := db.ListTables(context.Background(), nil)
	fmt.Println(err)
	// Output: <nil>
}

// Our retryer, with DynamoDB's own defaults.
func Example_retryer() {
	cfg, stop := flakyDynamoDB()
	defer stop()

	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Name, o.MaxAttempts, o.BaseDelay = "dynamodb", 4, 25*time.Millisecond
	})
	db := dynamodb.NewFromConfig(cfg, func(o *dynamodb.Options) {
		o.Retryer = r
		o.APIOptions = append(o.APIOptions, r.Attach)
	})

	_, err := db.ListTables(context.Background(), nil)
	fmt.Println(err)
	// Output: <nil>
}
