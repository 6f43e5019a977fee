// Package ratelimit has retry quotas: token buckets that retries drain and
// successes refill.
//
// [Elastic] grows with traffic, and is the one to pick. [TokenRateLimit] has a
// fixed size, and [None] never refuses. Each is a RateLimiter for package retry
// and for the AWS SDK's standard retryer. [TokenBucket] is the counter beneath
// them.
//
// The package can replace github.com/aws/aws-sdk-go-v2/aws/ratelimit by a change
// of import path. The answers are the same, with three exceptions: a refund that overflows
// fills the bucket, a release func refunds only once, and a zero TokenRateLimit is empty.
//
// The SDK's QuotaExceededError, as the target of errors.As, finds a refusal by either package.
// Ours finds only our own. Keep matching the SDK's error while any client has the SDK's quota.
package ratelimit
