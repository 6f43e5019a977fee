package retrygrpc_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

var watching = []grpc.ServerOption{
	grpc.ChainUnaryInterceptor(retrygrpc.UnaryServerInterceptor()),
	grpc.ChainStreamInterceptor(retrygrpc.StreamServerInterceptor()),
}

func handling(handle func(context.Context) error) *service {
	return &service{handle: func(ctx context.Context, _ int, _ func(string)) error { return handle(ctx) }}
}

func TestServersSignal(t *testing.T) {
	beneath := func(s *service) client { return dial(t, listen(t, s), quick()...) }
	down, busy := beneath(failing(errUnavailable)), beneath(failing(withRetryInfo(codes.ResourceExhausted, 0)))
	refusing := beneath(failing(errUnavailable, "-1"))
	notYet := beneath(failing(withRetryInfo(codes.NotFound, 0)))
	missing := beneath(failing(status.Error(codes.NotFound, ""), "-1"))
	giveUp := func(ctx context.Context) error { return down.unary(ctx, retrygrpc.Repeatable()) }
	refusal := []string{"-1"}

	for name, row := range map[string]struct {
		handle func(context.Context) error
		want   []string
	}{
		"gave up":                  {giveUp, refusal},
		"gave up, with own error":  {func(ctx context.Context) error { _ = giveUp(ctx); return errUnavailable }, refusal},
		"gave up, and fell back":   {func(ctx context.Context) error { _ = giveUp(ctx); return nil }, nil},
		"failed by itself":         {func(context.Context) error { return errUnavailable }, nil},
		"was not allowed to retry": {func(ctx context.Context) error { return down.unary(ctx) }, nil},
		"was refused":              {func(ctx context.Context) error { return refusing.unary(ctx) }, refusal},
		"was refused on a two-way stream": {func(ctx context.Context) error {
			_, err := drain(must(refusing.FullDuplexCall(ctx)))
			return err
		}, refusal},
		"was refused what it would not have retried": {func(ctx context.Context) error {
			_ = missing.unary(ctx)
			_, _ = drain(must(missing.FullDuplexCall(ctx)))
			return errUnavailable
		}, nil},
		"has its own pushback": {func(ctx context.Context) error {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "25"))
			return giveUp(ctx)
		}, []string{"25"}},
		"has its own RetryInfo": {func(ctx context.Context) error {
			_ = giveUp(ctx)
			return withRetryInfo(codes.Unavailable, time.Second)
		}, nil},
		"forwards a RetryInfo": {func(ctx context.Context) error {
			return fmt.Errorf("stock: %w", busy.unary(ctx, retrygrpc.Repeatable()))
		}, refusal},
		"forwards a copy of a RetryInfo": {func(ctx context.Context) error {
			return status.ErrorProto(status.Convert(busy.serverStream(ctx, retrygrpc.Repeatable())).Proto())
		}, refusal},
		"forwards a RetryInfo from Do": {func(ctx context.Context) error {
			_, err := retry.Do(ctx, retry.NewStandard(), func(context.Context) (int, error) {
				return 0, retry.After(withRetryInfo(codes.Unavailable, time.Millisecond), time.Millisecond)
			})
			return err
		}, refusal},
		"forwards a RetryInfo with a code that is otherwise not retried": {func(ctx context.Context) error {
			return notYet.unary(ctx, retrygrpc.Repeatable())
		}, refusal},
		"replaces a RetryInfo": {func(ctx context.Context) error {
			_ = busy.unary(ctx, retrygrpc.Repeatable())
			return withRetryInfo(codes.Unavailable, time.Second)
		}, nil},
		"asks for its stream's compressors": {func(ctx context.Context) error {
			if _, err := grpc.ClientSupportedCompressors(ctx); err != nil {
				return err
			}
			return giveUp(ctx)
		}, refusal},
	} {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, func(t *testing.T, call caller) {
				var trailer metadata.MD
				err := call(dial(t, listen(t, handling(row.handle), watching...)), t.Context(), grpc.Trailer(&trailer))
				if !slices.Equal(trailer[pushbackKey], row.want) {
					t.Errorf("pushback %q, want %q: %v", trailer[pushbackKey], row.want, err)
				}
			})
		})
	}
}

func TestSignalIsOnlyForCodesThatClientsRetry(t *testing.T) {
	down := dial(t, listen(t, failing(errUnavailable)), quick(func(o *retry.StandardOptions) { o.RetryCost = 0 })...)
	retried := []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Aborted, codes.Internal, codes.Unknown}
	bothKinds(t, func(t *testing.T, call caller) {
		c := dial(t, listen(t, &service{handle: func(ctx context.Context, n int, _ func(string)) error {
			_ = down.unary(ctx, retrygrpc.Repeatable())
			return status.Error(codes.Code(n), "")
		}}, watching...))
		for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
			var trailer metadata.MD
			err := call(c, t.Context(), grpc.Trailer(&trailer))
			if signaled := trailer[pushbackKey] != nil; status.Code(err) != code || signaled != slices.Contains(retried, code) {
				t.Errorf("%v: the trailer is %v: %v", code, trailer, err)
			}
		}
	})
}

func TestStockClientObeys(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		for want, opts := range map[int][]grpc.ServerOption{1: watching, 4: nil} {
			down := dial(t, listen(t, failing(errUnavailable)), quick()...)
			s := handling(func(ctx context.Context) error { return down.unary(ctx, retrygrpc.Repeatable()) })
			err := call(dial(t, listen(t, s, opts...), grpc.WithDefaultServiceConfig(retryPolicy)), t.Context())
			if s.requests() != want || status.Code(err) != codes.Unavailable {
				t.Errorf("%d requests, want %d: %v", s.requests(), want, err)
			}
		}
	})
}

// The handler does its work, is throttled by another service, and passes on all that it was told.
func TestForwardedPushbackDoesNotRepeatWork(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		busy := dial(t, listen(t, failing(withRetryInfo(codes.ResourceExhausted, 0), "0")), quick()...)
		s := handling(func(ctx context.Context) error {
			var trailer metadata.MD
			err := call(busy, ctx, grpc.Trailer(&trailer))
			_ = grpc.SetTrailer(ctx, trailer)
			return err
		})
		wantStop(t, call(dial(t, listen(t, s), quick()...), t.Context()), codes.ResourceExhausted, retry.NotReplayable, 1)
	})
}

// proxyTo returns a client, with opts, of a watched handler that returns the error of its call to s.
func proxyTo(t *testing.T, s *service, limit time.Duration, opts ...grpc.DialOption) client {
	beneath := inMemory(t, s, retrygrpc.DialOptions(retry.NewStandard())...)
	return inMemoryWith(t, handling(func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return beneath.unary(ctx)
	}), watching, opts...)
}

func TestPushbackCrossesAProxyAsRetryInfo(t *testing.T) {
	throttle := status.Error(codes.ResourceExhausted, "slow down")
	bothKinds(t, func(t *testing.T, call caller) {
		for _, row := range []struct {
			reason   string
			limit    time.Duration
			opts     []grpc.CallOption
			stop     retry.Reason
			attempts int
			requests int
		}{
			{"the proxy has no time to wait, so its caller does", time.Second, []grpc.CallOption{retrygrpc.Repeatable()}, retry.AttemptsSpent, 3, 3},
			{"the proxy has retried", time.Minute, []grpc.CallOption{retrygrpc.Repeatable()}, retry.ServerRefused, 1, 3},
			{"the proxy may have done some work", time.Second, nil, retry.NotReplayable, 1, 1},
		} {
			synctest.Test(t, func(t *testing.T) {
				s, began := failing(throttle, "2000"), time.Now()
				err := call(proxyTo(t, s, row.limit, quick()...), t.Context(), row.opts...)
				wantStop(t, err, codes.ResourceExhausted, row.stop, row.attempts)
				waits := time.Duration(row.requests-1) * 2 * time.Second
				if took := time.Since(began); took < waits {
					t.Errorf("%s: took %v, want at least %v", row.reason, took, waits)
				}
				wantEqual(t, row.reason+": requests", s.requests(), row.requests)
				wantEqual(t, row.reason+": the message", status.Convert(err).Message(), "slow down")
			})
		}
	})
}

func TestWaitSurvivesTheUsualWaysToPassAnErrorOn(t *testing.T) {
	throttle := status.Error(codes.ResourceExhausted, "slow down")
	for name, row := range map[string]struct {
		passOn func(error) error
		waits  bool
	}{
		"wrapped":         {func(err error) error { return fmt.Errorf("stock: %w", err) }, true},
		"copied":          {func(err error) error { return status.Convert(err).Err() }, true},
		"quoted":          {func(err error) error { return status.Errorf(status.Code(err), "stock: %v", err) }, true},
		"another code":    {func(err error) error { return status.Errorf(codes.Internal, "stock: %v", err) }, false},
		"another message": {func(err error) error { return status.Error(status.Code(err), "your plan is used up") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			for _, s := range []*service{failing(throttle, "1"), failing(withRetryInfo(codes.ResourceExhausted, time.Millisecond))} {
				beneath := dial(t, listen(t, s), quick()...)
				c := dial(t, listen(t, handling(func(ctx context.Context) error {
					return row.passOn(beneath.unary(ctx, retrygrpc.Repeatable()))
				}), watching...), quick()...)
				err := c.unary(t.Context(), retrygrpc.Repeatable())
				if details := status.Convert(err).Details(); (len(details) == 1) != row.waits || s.requests() != 3 {
					t.Errorf("%d requests, and the details %v: %v", s.requests(), details, err)
				}
			}
		})
	}
}
