package retryhttp

import (
	"context"
	"slices"

	"github.com/retryquota/retryquota/retry"
)

// WithOptions returns a context whose requests are retried with other options, as by
// [retry.Standard.With]: they still share their host's quota. The options add to those
// of an earlier WithOptions.
func WithOptions(ctx context.Context, optFns ...func(*retry.StandardOptions)) context.Context {
	return context.WithValue(ctx, optionsKey{}, slices.Concat(optionsIn(ctx), optFns))
}

// withOptionsOf returns retryer, changed by any options that WithOptions has put in ctx.
func withOptionsOf(ctx context.Context, retryer *retry.Standard) *retry.Standard {
	if optFns := optionsIn(ctx); len(optFns) > 0 {
		return retryer.With(optFns...)
	}
	return retryer
}

type optionsKey struct{}

func optionsIn(ctx context.Context) []func(*retry.StandardOptions) {
	optFns, _ := ctx.Value(optionsKey{}).([]func(*retry.StandardOptions))
	return optFns
}
