package sdk

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

var (
	_ aws.RetryerV2        = (*retry.Standard)(nil)
	_ awsretry.RateLimiter = (*ratelimit.Elastic)(nil)
	_ awsretry.RateLimiter = ratelimit.None
	_ retry.BackoffDelayer = awsretry.NewExponentialJitterBackoff(0)
)

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

func TestTokenBucketMatches(t *testing.T) {
	for seed := range uint64(200) {
		rng := seeded(seed)
		// Up to half of uint, above which the SDK's refund overflows.
		amount := func() uint { return rng.UintN(pick[uint](rng, 2, 50, 1000, math.MaxUint/2)) }
		size := amount()
		ours, theirs := ratelimit.NewTokenBucket(size), awsratelimit.NewTokenBucket(size)
		for range 300 {
			var got, want string
			switch n := amount(); rng.IntN(7) {
			case 0:
				got, want = fmt.Sprint(ours.Resize(n)), fmt.Sprint(theirs.Resize(n))
			case 1, 2, 3:
				ours.Refund(n)
				theirs.Refund(n)
			default:
				got, want = fmt.Sprint(ours.Retrieve(n)), fmt.Sprint(theirs.Retrieve(n))
			}
			if got != want || ours.Remaining() != theirs.Remaining() {
				t.Fatalf("seed %d: %q with %d left, want %q with %d", seed, got, ours.Remaining(), want, theirs.Remaining())
			}
			if ours.Capacity() != theirs.Capacity() {
				t.Fatalf("seed %d: a capacity of %d, want %d", seed, ours.Capacity(), theirs.Capacity())
			}
		}
	}
}

func TestTokenRateLimitMatches(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for seed := range uint64(200) {
		rng := seeded(seed)
		size := pick[uint](rng, 0, 20, 500)
		ours, theirs := ratelimit.NewTokenRateLimit(size), awsratelimit.NewTokenRateLimit(size)
		var held [][2]func() error
		for range 300 {
			switch n := rng.UintN(30); {
			case rng.IntN(5) == 0:
				_, _ = ours.AddTokens(n), theirs.AddTokens(n)
			case rng.IntN(3) == 0 && len(held) > 0:
				_, _, held = held[0][0](), held[0][1](), held[1:]
			default:
				ctx := pick(rng, t.Context(), t.Context(), t.Context(), ended)
				a, got := ours.GetToken(ctx, n)
				b, want := theirs.GetToken(ctx, n)
				var refusal awsratelimit.QuotaExceededError
				switch {
				case got == nil && want == nil:
					held = append(held, [2]func() error{a, b})
				case errors.Is(got, context.Canceled) && errors.Is(want, context.Canceled):
				case !errors.As(got, &refusal) || !errors.Is(want, refusal) || got.Error() != want.Error():
					t.Fatalf("seed %d: got %v, want %v", seed, got, want)
				}
			}
			if ours.Remaining() != theirs.Remaining() {
				t.Fatalf("seed %d: %d tokens, want %d", seed, ours.Remaining(), theirs.Remaining())
			}
		}
	}
}

func responseError(status int, err error) error {
	return &awshttp.ResponseError{ResponseError: &smithyhttp.ResponseError{
		Response: &smithyhttp.Response{Response: &http.Response{StatusCode: status}}, Err: err,
	}}
}

// Each departure is checked on both sides, so that the docs stay true of the SDK.

func TestDepartureRefundOverflow(t *testing.T) {
	ours, theirs := ratelimit.NewTokenBucket(10), awsratelimit.NewTokenBucket(10)
	ours.Refund(math.MaxUint)
	theirs.Refund(math.MaxUint)
	if ours.Remaining() != 10 || theirs.Remaining() != 9 {
		t.Errorf("we hold %d, and the SDK %d", ours.Remaining(), theirs.Remaining())
	}
}

func TestDepartureReleaseTwice(t *testing.T) {
	ours, theirs := ratelimit.NewTokenRateLimit(10), awsratelimit.NewTokenRateLimit(10)
	for _, l := range []retry.RateLimiter{ours, theirs} {
		_, _ = l.GetToken(t.Context(), 5)
		release, _ := l.GetToken(t.Context(), 5)
		_, _ = release(), release()
	}
	if ours.Remaining() != 5 || theirs.Remaining() != 10 {
		t.Errorf("we hold %d, and the SDK %d", ours.Remaining(), theirs.Remaining())
	}
}

func TestDepartureZeroValue(t *testing.T) {
	if n := new(ratelimit.TokenRateLimit).Remaining(); n != 0 {
		t.Errorf("we hold %d", n)
	}
	defer func() {
		if recover() == nil {
			t.Error("the SDK's zero value no longer panics")
		}
	}()
	new(awsratelimit.TokenRateLimit).Remaining()
}
