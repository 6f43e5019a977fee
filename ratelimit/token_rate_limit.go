package ratelimit

import (
	"context"
	"sync/atomic"

	"github.com/retryquota/retryquota/internal/token"
)

// A TokenRateLimit is a retry quota of fixed size. It gives the same answers as
// the AWS SDK's. A busy client is better served by [Elastic].
//
// It is safe for concurrent use. The zero value refuses every cost above 0.
type TokenRateLimit struct{ bucket TokenBucket }

// NewTokenRateLimit returns a full quota of the given size.
func NewTokenRateLimit(tokens uint) *TokenRateLimit {
	l := new(TokenRateLimit)
	l.bucket.reshape(tokens, tokens)
	return l
}

// GetToken takes cost tokens, and returns a func that gives them back. Calls of
// that func after the first do nothing.
//
// It takes nothing if it fails: with a [QuotaExceededError] when there are too
// few tokens, or with an error that matches ctx.Err() when ctx has ended.
func (l *TokenRateLimit) GetToken(ctx context.Context, cost uint) (func() error, error) {
	if err := ctx.Err(); err != nil {
		return nil, token.Canceled(err)
	}
	if available, ok := l.bucket.Retrieve(cost); !ok {
		return nil, QuotaExceededError{Available: available, Requested: cost}
	}
	var released atomic.Bool
	return func() error {
		if !released.Swap(true) {
			l.bucket.Refund(cost)
		}
		return nil
	}, nil
}

// AddTokens deposits v tokens, up to the quota's size. It never fails.
func (l *TokenRateLimit) AddTokens(v uint) error {
	l.bucket.Refund(v)
	return nil
}

// Remaining returns the balance.
func (l *TokenRateLimit) Remaining() uint { return l.bucket.Remaining() }
