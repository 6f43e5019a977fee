package sdk

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	dynamodbtypes "github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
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
			if got != want || ours.Remaining() != theirs.Remaining() || ours.Capacity() != theirs.Capacity() {
				t.Fatalf("seed %d: %q with %d left, want %q with %d", seed, got, ours.Remaining(), want, theirs.Remaining())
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

type (
	wrapper   struct{ error }
	retryable struct {
		wrapper
		is bool
	}
	canceled struct {
		wrapper
		is bool
	}
	connection struct {
		wrapper
		is bool
	}
	temporary struct {
		wrapper
		is bool
	}
	timeout struct {
		wrapper
		is bool
	}
)

func (w wrapper) Unwrap() error            { return w.error }
func (e retryable) RetryableError() bool   { return e.is }
func (e canceled) CanceledError() bool     { return e.is }
func (e connection) ConnectionError() bool { return e.is }
func (e temporary) Temporary() bool        { return e.is }
func (e timeout) Timeout() bool            { return e.is }

var codes = slices.Concat(
	slices.Sorted(maps.Keys(awsretry.DefaultThrottleErrorCodes)),
	slices.Sorted(maps.Keys(awsretry.DefaultRetryableErrorCodes)),
	[]string{"AccessDenied", "NoSuchKey", "ValidationException", "throttling", ""},
)

// randomError builds a tree of everything that the SDK looks at, apart from the
// departures. dns is the tree's only DNS error.
func randomError(rng *rand.Rand, depth int, dns *net.DNSError) error {
	if depth == 0 {
		return pick[error](rng,
			errors.New("unknown"), errors.New("read: connection reset by peer"), errors.New("connection refused"),
			net.ErrClosed, syscall.ECONNREFUSED, syscall.EMFILE, syscall.EPIPE, os.ErrDeadlineExceeded,
			context.Canceled, context.DeadlineExceeded, dns,
			&smithy.GenericAPIError{Code: pick(rng, codes...)}, &smithy.GenericAPIError{Code: pick(rng, codes...)},
			&dynamodbtypes.ResourceNotFoundException{}, &dynamodbtypes.ProvisionedThroughputExceededException{},
		)
	}
	inner, is := randomError(rng, depth-1, dns), rng.IntN(2) == 0
	if rng.IntN(8) == 0 {
		return errors.Join(inner, randomError(rng, depth-1, dns))
	}
	return pick(rng,
		fmt.Errorf("wrapped: %w", inner), errors.New("flattened: "+inner.Error()),
		responseError(pick(rng, 400, 404, 408, 429, 429, 500, 501, 502, 503, 504), inner), responseError(429, inner),
		error(&url.Error{Op: "Get", Err: inner}), error(&net.OpError{Op: pick(rng, "dial", "Dial", "read", "accept"), Err: inner}),
		error(&smithy.OperationError{Err: inner}), error(&smithyhttp.RequestSendError{Err: inner}), error(&smithy.CanceledError{Err: inner}),
		pick[error](rng, retryable{wrapper{inner}, is}, canceled{wrapper{inner}, is}, connection{wrapper{inner}, is}),
		pick[error](rng, temporary{wrapper{inner}, is}, timeout{wrapper{inner}, is}),
	)
}

func anyError(rng *rand.Rand) error {
	return randomError(rng, rng.IntN(5), &net.DNSError{IsNotFound: rng.IntN(3) == 0, IsTemporary: rng.IntN(3) == 0, IsTimeout: rng.IntN(3) == 0})
}

func sdkClass(err error) retry.Class {
	switch {
	case !awsretry.IsErrorRetryables(awsretry.DefaultRetryables).IsErrorRetryable(err).Bool():
		return retry.Fatal
	case awsretry.IsErrorThrottles(awsretry.DefaultThrottles).IsErrorThrottle(err).Bool():
		return retry.Throttle
	}
	return retry.Transient
}

func TestClassifyMatches(t *testing.T) {
	rng, seen := seeded(1), map[retry.Class]int{}
	for range 50_000 {
		err := anyError(rng)
		got, want := retry.Classify(err), sdkClass(err)
		if seen[want]++; got != want {
			t.Fatalf("%T %q: got %v, want %v", err, err, got, want)
		}
	}
	if min(seen[retry.Fatal], seen[retry.Transient], seen[retry.Throttle]) < 2000 {
		t.Errorf("too few of some class: %v", seen)
	}
}

// Each of our loops makes the attempts that the SDK's retryer does in its own, and ends
// at the same balance.
func TestAccountingMatches(t *testing.T) {
	underSDK := func(r aws.Retryer, options ...func(*middleware.Stack) error) func(context.Context, func() error) error {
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
	trace := func(seed uint64, quota interface{ Remaining() uint }, call func(context.Context, func() error) error) (lines []string) {
		rng := seeded(seed)
		for i := range 300 {
			attempts, failing := 0, []float64{0.1, 0.9, 0.3}[i/100]
			err := call(context.Background(), func() error {
				if attempts++; rng.Float64() < failing {
					return anyError(rng)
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
			want := trace(seed, reference, underSDK(awsretry.NewStandard(func(o *awsretry.StandardOptions) {
				o.RateLimiter, o.MaxAttempts = reference, maxAttempts
			})))
			for name, loop := range map[string]func(*retry.Standard) func(context.Context, func() error) error{
				"the SDK's loop": func(r *retry.Standard) func(context.Context, func() error) error { return underSDK(r) },
				"Attach":         func(r *retry.Standard) func(context.Context, func() error) error { return underSDK(r, r.Attach) },
				"Do": func(r *retry.Standard) func(context.Context, func() error) error {
					return func(ctx context.Context, op func() error) error {
						_, err := retry.Do(ctx, r, func(context.Context) (int, error) { return 0, op() })
						return err
					}
				},
			} {
				quota := ratelimit.NewTokenRateLimit(500)
				r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.MaxAttempts = quota, maxAttempts })
				for i, got := range trace(seed, quota, loop(r)) {
					if got != want[i] {
						t.Fatalf("%s, seed %d, call %d: attempts, balance, ok and refused are %s, want %s", name, seed, i, got, want[i])
					}
				}
			}
		})
	}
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

func TestDeparturesOfClassify(t *testing.T) {
	for name, tt := range map[string]struct {
		err          error
		ours, theirs retry.Class
	}{
		"certificate":    {&smithyhttp.RequestSendError{Err: &url.Error{Err: &tls.CertificateVerificationError{Err: io.EOF}}}, retry.Fatal, retry.Transient},
		"EOF":            {&url.Error{Err: io.EOF}, retry.Transient, retry.Fatal},
		"attempts spent": {&smithy.OperationError{Err: &awsretry.MaxAttemptsError{Err: responseError(503, io.EOF)}}, retry.Fatal, retry.Transient},
		"quota exceeded": {errors.Join(responseError(503, io.EOF), fmt.Errorf("%w", awsratelimit.QuotaExceededError{})), retry.Fatal, retry.Transient},
	} {
		if ours, theirs := retry.Classify(tt.err), sdkClass(tt.err); ours != tt.ours || theirs != tt.theirs {
			t.Errorf("%s: we say %v, and the SDK %v", name, ours, theirs)
		}
	}
}

func TestMarksReachTheSDKsRetryer(t *testing.T) {
	busy := responseError(503, io.EOF)
	for err, want := range map[error]retry.Class{
		retry.Mark(busy, retry.Fatal): retry.Fatal, &retry.Error{Last: busy}: retry.Fatal, retry.After(io.EOF, time.Second): retry.Transient,
	} {
		if got := sdkClass(err); got != want {
			t.Errorf("%v: the SDK says %v", err, got)
		}
	}
}
