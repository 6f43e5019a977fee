package peers

import (
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"

	"github.com/retryquota/retryquota/retry"
)

func BenchmarkAdaptiveUnthrottled(b *testing.B) {
	firstTry := func(r aws.RetryerV2) op {
		return func(int) bool {
			release, err := r.GetAttemptToken(ctx)
			return err == nil && release(nil) == nil
		}
	}
	measure(b, "ours", func(*testing.B) op {
		return firstTry(retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true }))
	})
	measure(b, "aws-adaptive", func(*testing.B) op { return firstTry(awsretry.NewAdaptiveMode()) })
}
