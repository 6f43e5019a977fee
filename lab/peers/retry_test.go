package peers

import (
	"context"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	sethvargo "github.com/sethvargo/go-retry"

	"github.com/retryquota/retryquota/retry"
)

func measureRetryers(b *testing.B, setUp func(aws.RetryerV2) op) {
	measure(b, "ours", func(*testing.B) op { return setUp(retry.NewStandard()) })
	measure(b, "aws", func(*testing.B) op { return setUp(awsretry.NewStandard()) })
}

func BenchmarkFirstTry(b *testing.B) {
	measureRetryers(b, func(r aws.RetryerV2) op {
		return func(int) bool {
			release, err := r.GetAttemptToken(ctx)
			return err == nil && release(nil) == nil
		}
	})
}

func BenchmarkOneRetry(b *testing.B) {
	// What the SDK's loop sees of a 503.
	var failure error = &awshttp.ResponseError{RequestID: "request", ResponseError: &smithyhttp.ResponseError{
		Response: &smithyhttp.Response{Response: &http.Response{StatusCode: http.StatusServiceUnavailable}},
		Err:      &smithy.GenericAPIError{Code: "ServiceUnavailable", Message: "try again"},
	}}
	measureRetryers(b, func(r aws.RetryerV2) op {
		return func(int) bool {
			if !r.IsErrorRetryable(failure) {
				return false
			}
			release, err := r.GetRetryToken(ctx, failure)
			if err != nil {
				return true // more than 35 goroutines were preempted holding tokens
			}
			_, err = r.RetryDelay(1, failure)
			return err == nil && release(nil) == nil
		}
	})
}

func succeed(context.Context) (int, error) { return 1, nil }

func oursDo(*testing.B) op {
	r := retry.NewStandard()
	return func(int) bool { n, _ := retry.Do(ctx, r, succeed); return n == 1 }
}

func BenchmarkDoFailsafe(b *testing.B) {
	measure(b, "ours", oursDo)
	measure(b, "failsafe-go", func(*testing.B) op {
		executor := failsafe.With(retrypolicy.NewWithDefaults[int]())
		get := func() (int, error) { return succeed(ctx) }
		return func(int) bool { n, _ := executor.Get(get); return n == 1 }
	})
}

func BenchmarkRun(b *testing.B) {
	measure(b, "ours", func(*testing.B) op {
		r := retry.NewStandard()
		return func(int) bool { return retry.Run(ctx, r, func(context.Context) error { return nil }) == nil }
	})
	measure(b, "failsafe-go", func(*testing.B) op {
		executor := failsafe.With(retrypolicy.NewWithDefaults[any]())
		return func(int) bool { return executor.Run(func() error { return nil }) == nil }
	})
}

// One first attempt in 100 fails, and is retried without a backoff.
func BenchmarkDoFailing(b *testing.B) {
	attempt := func(i int, attempts *int) (int, error) {
		if *attempts++; *attempts == 1 && i%100 == 0 {
			return 0, io.ErrUnexpectedEOF
		}
		return 1, nil
	}
	measure(b, "ours", func(*testing.B) op {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.BaseDelay = 0 })
		return func(i int) bool {
			attempts := 0
			n, _ := retry.Do(ctx, r, func(context.Context) (int, error) { return attempt(i, &attempts) })
			return n == 1
		}
	})
	measure(b, "failsafe-go", func(*testing.B) op {
		executor := failsafe.With(retrypolicy.NewWithDefaults[int]())
		return func(i int) bool {
			attempts := 0
			n, _ := executor.Get(func() (int, error) { return attempt(i, &attempts) })
			return n == 1
		}
	})
}

func BenchmarkDoNoQuota(b *testing.B) {
	measure(b, "ours", oursDo)
	measure(b, "sethvargo", func(*testing.B) op {
		backoff := sethvargo.WithMaxRetries(2, sethvargo.NewExponential(50*time.Millisecond))
		return func(int) bool { n, _ := sethvargo.DoValue(ctx, backoff, succeed); return n == 1 }
	})
}
