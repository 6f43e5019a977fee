package sdk

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A loop calls op until it succeeds or a retryer stops.
type loop func(ctx context.Context, op func() error) error

// sdkLoop is the SDK's retry step, on a stack with nothing else but options.
func sdkLoop(r aws.Retryer, options ...func(*middleware.Stack) error) loop {
	return func(ctx context.Context, op func() error) error {
		stack := middleware.NewStack("Op", smithyhttp.NewStackRequest)
		_ = stack.Finalize.Add(awsretry.NewAttemptMiddleware(r, smithyhttp.RequestCloner), middleware.After)
		for _, option := range options {
			_ = option(stack)
		}
		_, _, err := stack.HandleMiddleware(ctx, nil, middleware.HandlerFunc(func(context.Context, any) (any, middleware.Metadata, error) {
			return nil, middleware.Metadata{}, op()
		}))
		return err
	}
}

var ourLoops = map[string]func(*retry.Standard) loop{
	"alone":    func(r *retry.Standard) loop { return sdkLoop(r) },
	"attached": func(r *retry.Standard) loop { return sdkLoop(r, r.Attach) },
	"Do": func(r *retry.Standard) loop {
		return func(ctx context.Context, op func() error) error {
			_, err := retry.Do(ctx, r, func(context.Context) (int, error) { return 0, op() })
			return err
		}
	},
}

// undisputedError draws an error for the given attempt, other than those of TestDeparturesInAccounting.
func undisputedError(rng *rand.Rand, attempt int) error {
	for {
		err := anyError(rng)
		class := sdkClass(err)
		var answer *smithyhttp.ResponseError
		blamesRequest := errors.As(err, &answer) && (answer.HTTPStatusCode() == 400 || answer.HTTPStatusCode() == 404)
		if class == retry.Classify(err) && (class != retry.Fatal || attempt == 1 && !blamesRequest) {
			return err
		}
	}
}

// Each of our loops makes the attempts that the SDK's retryer does in its own, and ends
// at the same balance.
func TestAccountingMatches(t *testing.T) {
	trace := func(seed uint64, quota interface{ Remaining() uint }, call loop) (lines []string) {
		rng := seeded(seed)
		for i := range 300 {
			attempts, failing := 0, []float64{0.1, 0.9, 0.3}[i/100]
			err := call(context.Background(), func() error {
				attempts++
				if rng.Float64() < failing {
					return undisputedError(rng, attempts)
				}
				return nil
			})
			lines = append(lines, fmt.Sprint(attempts, quota.Remaining(), err == nil, errors.As(err, new(awsratelimit.QuotaExceededError))))
		}
		return lines
	}
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			maxAttempts := int(seed % 5)
			reference := awsratelimit.NewTokenRateLimit(500)
			want := trace(seed, reference, sdkLoop(awsretry.NewStandard(func(o *awsretry.StandardOptions) {
				o.RateLimiter, o.MaxAttempts = reference, maxAttempts
			})))
			for name, newLoop := range ourLoops {
				quota := ratelimit.NewTokenRateLimit(500)
				r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.MaxAttempts = quota, maxAttempts })
				for i, got := range trace(seed, quota, newLoop(r)) {
					if got != want[i] {
						t.Fatalf("%s, seed %d, call %d: attempts, balance, ok and refused are %s, want %s", name, seed, i, got, want[i])
					}
				}
			}
		})
	}
}

// Where our accounting departs from the SDK's, so that a healthy service does not drain the quota.
func TestDeparturesInAccounting(t *testing.T) {
	var (
		unavailable = responseError(503, &smithy.GenericAPIError{Code: "ServiceUnavailable"})
		notFound    = responseError(404, &smithy.GenericAPIError{Code: "NoSuchKey"})
		unknown     = errors.New("unknown")
		conflict    = retry.Mark(unknown, retry.Conflict)
		progress    = retry.Progress(unavailable)
	)
	for name, tt := range map[string]struct {
		script                  []error
		theirs, alone, attached int // the change in the balance
	}{
		"a first attempt ends in a 404":       {[]error{notFound}, 0, 0, +1},
		"a retry ends in a 404":               {[]error{unavailable, notFound}, -14, 0, 0},
		"a retry ends in another fatal error": {[]error{unavailable, unknown}, -14, 0, 0},
		"three conflicts":                     {[]error{conflict, conflict, conflict}, -28, 0, +1},
		"progress twice, then a success":      {[]error{progress, progress, nil}, -14, 0, +1},
	} {
		check := func(way string, want int, newLoop func(*ratelimit.TokenRateLimit) loop) {
			quota, attempts := ratelimit.NewTokenRateLimit(500), 0
			_, _ = quota.GetToken(t.Context(), 100)
			_ = newLoop(quota)(t.Context(), func() error {
				attempts++
				return tt.script[attempts-1]
			})
			if got := int(quota.Remaining()) - 400; got != want || attempts != len(tt.script) {
				t.Errorf("%s, %s: %+d tokens after %d attempts, want %+d", name, way, got, attempts, want)
			}
		}
		check("the SDK's own", tt.theirs, func(quota *ratelimit.TokenRateLimit) loop { return sdkLoop(sdkRetryer(quota, 0)) })
		for way, want := range map[string]int{"alone": tt.alone, "attached": tt.attached, "Do": tt.attached} {
			check(way, want, func(quota *ratelimit.TokenRateLimit) loop {
				return ourLoops[way](newRig(func(o *retry.StandardOptions) { o.RateLimiter = quota }).Standard)
			})
		}
	}
}
