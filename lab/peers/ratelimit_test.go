package peers

import (
	"testing"

	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

func BenchmarkRetrieveRefund(b *testing.B) {
	measure(b, "ours", func(*testing.B) op {
		bucket := ratelimit.NewTokenBucket(500)
		return func(int) bool { _, ok := bucket.Retrieve(5); bucket.Refund(5); return ok }
	})
	measure(b, "aws", func(*testing.B) op {
		bucket := awsratelimit.NewTokenBucket(500)
		return func(int) bool { _, ok := bucket.Retrieve(5); bucket.Refund(5); return ok }
	})
}

// measureLimiters calls both limiters through the interface, as a retryer does.
func measureLimiters(b *testing.B, tokens uint, setUp func(retry.RateLimiter) op) {
	measure(b, "ours", func(*testing.B) op { return setUp(ratelimit.NewTokenRateLimit(tokens)) })
	measure(b, "aws", func(*testing.B) op { return setUp(awsratelimit.NewTokenRateLimit(tokens)) })
}

func BenchmarkAddTokens(b *testing.B) {
	measureLoop(b, "ours", func(*testing.B) loop {
		l := ratelimit.NewTokenRateLimit(500)
		return func(n int) bool {
			for range n {
				_ = l.AddTokens(1)
			}
			return l.Remaining() == 500
		}
	})
	measureLoop(b, "aws", func(*testing.B) loop {
		l := awsratelimit.NewTokenRateLimit(500)
		return func(n int) bool {
			for range n {
				_ = l.AddTokens(1)
			}
			return l.Remaining() == 500
		}
	})
}

func BenchmarkGetToken(b *testing.B) {
	measureLimiters(b, 500, func(l retry.RateLimiter) op {
		return func(int) bool {
			release, err := l.GetToken(ctx, 5)
			return err == nil && release() == nil
		}
	})
}

func BenchmarkRefused(b *testing.B) {
	measureLimiters(b, 10, func(l retry.RateLimiter) op {
		return func(int) bool { _, err := l.GetToken(ctx, 14); return err != nil }
	})
}
