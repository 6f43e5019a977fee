package retry_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
)

// The tests in lab/sdk cover Attach on the SDK's stacks.

// invoke sends body through a plain stack. Its result is the response's body.
func invoke(ctx context.Context, body io.Reader, do smithyhttp.ClientDoFunc, options ...func(*middleware.Stack) error) (any, error) {
	stack := middleware.NewStack("Put", smithyhttp.NewStackRequest)
	err := errors.Join(
		stack.Serialize.Add(middleware.SerializeMiddlewareFunc("Serialize", func(ctx context.Context, in middleware.SerializeInput, next middleware.SerializeHandler) (out middleware.SerializeOutput, md middleware.Metadata, err error) {
			in.Request, err = in.Request.(*smithyhttp.Request).SetStream(body)
			if err != nil {
				return out, md, err
			}
			return next.HandleSerialize(ctx, in)
		}), middleware.After),
		stack.Finalize.Add(middleware.FinalizeMiddlewareFunc("Signing", func(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (middleware.FinalizeOutput, middleware.Metadata, error) {
			in.Request.(*smithyhttp.Request).Header.Add("Signature", "x")
			return next.HandleFinalize(ctx, in)
		}), middleware.After),
		stack.Deserialize.Add(middleware.DeserializeMiddlewareFunc("Deserialize", func(ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler) (middleware.DeserializeOutput, middleware.Metadata, error) {
			out, md, err := next.HandleDeserialize(ctx, in)
			if err != nil {
				return out, md, err
			}
			resp := out.RawResponse.(*smithyhttp.Response)
			out.Result = resp.Body
			if resp.StatusCode != http.StatusOK {
				err = &smithyhttp.ResponseError{Response: resp, Err: errors.New("refused")}
			}
			return out, md, err
		}), middleware.After),
	)
	for _, option := range options {
		err = errors.Join(err, option(stack))
	}
	if err != nil {
		return nil, err
	}
	handler := smithyhttp.NewClientHandler(do) //nolint:staticcheck // smithy-go v1.21.0 has no other constructor
	result, _, err := middleware.DecorateHandler(handler, stack).Handle(ctx, nil)
	return result, err
}

func answer(code int) (*http.Response, error) {
	return &http.Response{StatusCode: code, Body: http.NoBody}, nil
}

func TestAttemptIsKnownBeneathAttach(t *testing.T) {
	var got []int
	r := retry.NewStandard(backoffOf(0))
	_, _ = invoke(t.Context(), nil, func(req *http.Request) (*http.Response, error) {
		got = append(got, retry.Attempt(req.Context()))
		return answer(http.StatusServiceUnavailable)
	}, r.Attach)
	if want := []int{1, 2, 3}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAttachRewindsOnAPlainStack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, stream := newRig(), strings.NewReader("skip payload")
		_, _ = stream.Seek(5, io.SeekStart)
		var seen []string
		_, err := invoke(t.Context(), stream, func(req *http.Request) (*http.Response, error) {
			body, _ := io.ReadAll(req.Body)
			seen = append(seen, string(body)+" "+strings.Join(req.Header["Signature"], ""))
			r.calls++
			return answer([]int{503, 503, 200}[r.calls-1])
		}, r.Attach, r.Attach) // attaching twice must not nest two loops
		if want := []string{"payload x", "payload x", "payload x"}; err != nil || !slices.Equal(seen, want) {
			t.Errorf("the server saw %q, and the caller %v", seen, err)
		}
		r.want(t, 3, 386)
	})
}

// oneWay can tell its position, but not go back.
type oneWay struct {
	*strings.Reader
	broken *bool
}

func (o oneWay) Seek(offset int64, whence int) (int64, error) {
	if *o.broken {
		return 0, errFatal
	}
	return o.Reader.Seek(offset, whence)
}

func TestAttachStopsWithoutAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var broken bool
		for _, stream := range []io.Reader{oneWay{strings.NewReader("a"), &broken}, io.MultiReader(strings.NewReader("a"))} {
			r := newRig()
			_, err := invoke(t.Context(), stream, func(*http.Request) (*http.Response, error) {
				r.calls, broken = r.calls+1, true
				return answer(503)
			}, r.Attach)
			wantStop(t, err, retry.NotReplayable)
			if !errors.As(err, new(*smithyhttp.ResponseError)) {
				t.Errorf("the last failure is lost: %v", err)
			}
			r.want(t, 1, 400)
		}
	})
}

func TestAttachTimesOutAttemptsButNotBodies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
		var last context.Context
		result, err := invoke(t.Context(), nil, func(req *http.Request) (*http.Response, error) {
			r.calls, last = r.calls+1, req.Context()
			if r.calls == 1 {
				<-last.Done()
				return nil, last.Err()
			}
			return answer(200)
		}, r.Attach)
		if err != nil {
			t.Fatal(err)
		}
		if first := r.events[0].Err; !errors.Is(first, context.DeadlineExceeded) || errors.Is(first, context.Canceled) {
			t.Fatalf("the first attempt's error is %v, want a timeout", first)
		}
		time.Sleep(time.Hour)
		before := last.Err()
		_ = result.(io.Closer).Close()
		if before != nil || last.Err() == nil {
			t.Errorf("the context's error is %v before Close, and %v after", before, last.Err())
		}
	})
}

func TestAttachDoesNotHandOverACutOffBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
		var contexts []context.Context
		_, err := invoke(t.Context(), nil, func(req *http.Request) (*http.Response, error) {
			contexts = append(contexts, req.Context())
			if len(contexts) == 1 {
				return answer(503)
			}
			time.Sleep(2 * time.Second)
			return answer(200)
		}, r.Attach)
		wantStop(t, err, retry.AttemptsSpent, context.DeadlineExceeded)
		if contexts[0].Err() == nil {
			t.Error("a failed attempt's context was never ended")
		}
	})
}

func TestAPanicInAStackLosesNoTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		defer func() {
			if recover() != "boom" {
				t.Error("the panic was lost")
			}
			r.want(t, 2, 400)
		}()
		_, _ = invoke(t.Context(), nil, func(*http.Request) (*http.Response, error) {
			if r.calls++; r.calls == 2 {
				panic("boom")
			}
			return answer(503)
		}, r.Attach)
	})
}

func TestSDKReleasesSettleOnce(t *testing.T) {
	r := newRig(func(o *retry.StandardOptions) { o.RateLimiter = mintingLimiter{o.RateLimiter} })
	for _, results := range [][]error{{nil, nil}, {errBusy, nil}} {
		releaseRetry, err := r.GetRetryToken(t.Context(), errBusy)
		if err != nil {
			t.Fatal(err)
		}
		releaseAttempt, _ := r.GetAttemptToken(t.Context())
		_, _, _ = releaseRetry(results[0]), releaseRetry(results[1]), releaseAttempt(results[0])
	}
	_ = r.GetInitialToken()(nil)
	r.want(t, 0, 387)
}
