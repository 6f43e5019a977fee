package sdk

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// withElasticQuota keeps the SDK's retryer, and gives it the elastic quota.
func withElasticQuota(cfg aws.Config) *dynamodb.Client {
	db := dynamodb.NewFromConfig(cfg, func(o *dynamodb.Options) {
		standard := func(s *awsretry.StandardOptions) {
			s.RateLimiter = ratelimit.NewElastic()
			s.MaxAttempts, s.BaseDelay = 4, 25*time.Millisecond // DynamoDB's own defaults
		}
		o.Retryer = awsretry.NewStandard(standard)
		if o.RetryMode == aws.RetryModeAdaptive {
			o.Retryer = awsretry.NewAdaptiveMode(func(a *awsretry.AdaptiveModeOptions) {
				a.StandardOptions = append(a.StandardOptions, standard)
			})
		}
	})
	return db
}

func withOurRetryer(cfg aws.Config) *dynamodb.Client {
	r := retry.NewStandard(func(s *retry.StandardOptions) {
		s.Name = "dynamodb"
		s.MaxAttempts, s.BaseDelay = 4, 25*time.Millisecond // DynamoDB's own defaults
		s.Adaptive = cfg.RetryMode == aws.RetryModeAdaptive
	})
	db := dynamodb.NewFromConfig(cfg, func(o *dynamodb.Options) {
		o.Retryer = r
		o.APIOptions = append(o.APIOptions, r.Attach)
	})
	return db
}

func Example_limiter() {
	db := withElasticQuota(direct(scripted(busy, ok), nil))
	_, err := db.ListTables(context.Background(), nil)
	fmt.Println(err)
	// Output: <nil>
}

func Example_retryer() {
	db := withOurRetryer(direct(scripted(busy, ok), nil))
	_, err := db.ListTables(context.Background(), nil)
	fmt.Println(err)
	// Output: <nil>
}

// One operation has options of its own, and still shares the client's quota.
func Example_with() {
	ctx, r := context.Background(), retry.NewStandard()
	db := dynamodb.NewFromConfig(direct(scripted(busy, busy, busy, ok), r, r.Attach))

	_, err := db.ListTables(ctx, nil, func(o *dynamodb.Options) {
		o.Retryer = r.With(func(s *retry.StandardOptions) { s.MaxAttempts = 6 })
	})
	fmt.Println(err)
	// Output: <nil>
}

var errUnprocessed = retry.Mark(errors.New("some items were not processed"), retry.Throttle)

// writeBatch writes up to 25 items.
func writeBatch(ctx context.Context, r *retry.Standard, db *dynamodb.Client, items []types.WriteRequest) error {
	_, err := retry.Do(ctx, r, func(ctx context.Context) (struct{}, error) {
		out, err := db.BatchWriteItem(ctx, &dynamodb.BatchWriteItemInput{
			RequestItems: map[string][]types.WriteRequest{"orders": items},
		})
		if err != nil {
			return struct{}{}, err
		}
		// A success means that at least one item was written.
		items = out.UnprocessedItems["orders"]
		if len(items) > 0 {
			return struct{}{}, retry.Progress(errUnprocessed)
		}
		return struct{}{}, nil
	})
	return err
}

// A batch that comes back with unprocessed items goes on for as long as it makes progress.
func Example_progress() {
	orders := newTable(func(asked int) int { return min(asked, 20) })
	ctx, cfg, items := context.Background(), direct(orders, nil), puts(40)

	cfg.RetryMode = aws.RetryModeAdaptive
	db := withOurRetryer(cfg)
	batches := retry.NewStandard(func(s *retry.StandardOptions) { s.Adaptive = true })
	for batch := range slices.Chunk(items, 25) {
		if err := writeBatch(ctx, batches, db, batch); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(len(orders.written), "items in", orders.requests, "requests")
	// Output: 40 items in 3 requests
}
