package oldsdk

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/sfn"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/swf"
	swftypes "github.com/aws/aws-sdk-go-v2/service/swf/types"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A service answers without a network, so that it works on a fake clock.
type service struct {
	status     func(request int64) int // counted from 1
	latency    time.Duration
	retryAfter string
	requests   atomic.Int64
}

func failing(times int64) *service {
	return &service{status: func(request int64) int {
		if request <= times {
			return http.StatusServiceUnavailable
		}
		return http.StatusOK
	}}
}

func (s *service) Do(req *http.Request) (*http.Response, error) {
	status := s.status(s.requests.Add(1))
	select {
	case <-time.After(s.latency):
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
	w := httptest.NewRecorder()
	w.Header().Set("X-Amz-Retry-After", s.retryAfter)
	w.WriteHeader(status)
	fmt.Fprint(w, "{}")
	return w.Result(), nil
}

func (s *service) config(r aws.Retryer, options ...func(*middleware.Stack) error) aws.Config {
	return aws.Config{Region: "us-east-1", HTTPClient: s, APIOptions: options, Retryer: func() aws.Retryer { return r }}
}

func listQueues(ctx context.Context, cfg aws.Config) error {
	_, err := sqs.NewFromConfig(cfg).ListQueues(ctx, nil)
	return err
}

// Anything that upgrades the SDK or smithy-go here, such as the root's go.mod, defeats these tests.
func TestTheVersionsAreOld(t *testing.T) {
	if aws.SDKVersion != "1.36.3" {
		t.Errorf("the SDK is v%s", aws.SDKVersion)
	}
	stack := middleware.NewStack("Op", smithyhttp.NewStackRequest)
	step := awsretry.NewAttemptMiddleware(aws.NopRetryer{}, smithyhttp.RequestCloner)
	if errors.Join(stack.Finalize.Add(step, middleware.After), stack.Finalize.Add(step, middleware.After)) == nil {
		t.Error("smithy-go accepts two steps with one ID, as only newer versions do")
	}
}

// The tests named after differences check what docs/aws-sdk.md says of older SDKs.

func TestDifferencesInWhatIsRetried(t *testing.T) {
	tooMany := &smithyhttp.ResponseError{
		Response: &smithyhttp.Response{Response: &http.Response{StatusCode: http.StatusTooManyRequests}},
		Err:      &smithy.GenericAPIError{Code: "UnknownError"},
	}
	for _, err := range []error{&smithy.GenericAPIError{Code: "ExpiredToken"}, tooMany} {
		if theirs, ours := awsretry.NewStandard().IsErrorRetryable(err), retry.NewStandard().IsErrorRetryable(err); theirs || !ours {
			t.Errorf("%v: the SDK's retryer says %v, and ours %v", err, theirs, ours)
		}
	}
}

func TestDifferencesInCosts(t *testing.T) {
	for err, want := range map[error][2]uint{
		errors.New("connection reset"):              {5, 14},
		context.DeadlineExceeded:                    {10, 14},
		&smithy.GenericAPIError{Code: "Throttling"}: {5, 5},
	} {
		quotas := [2]*ratelimit.TokenRateLimit{ratelimit.NewTokenRateLimit(500), ratelimit.NewTokenRateLimit(500)}
		_, _ = awsretry.NewStandard(func(o *awsretry.StandardOptions) { o.RateLimiter = quotas[0] }).GetRetryToken(t.Context(), err)
		_, _ = retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quotas[1] }).GetRetryToken(t.Context(), err)
		if got := [2]uint{500 - quotas[0].Remaining(), 500 - quotas[1].Remaining()}; got != want {
			t.Errorf("%v: the SDK's retryer and ours charge %v, want %v", err, got, want)
		}
	}
}

func TestDifferencesInWaits(t *testing.T) {
	for r, ceiling := range map[aws.Retryer]time.Duration{awsretry.NewStandard(): 2 * time.Second, retry.NewStandard(): 50 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			var longest time.Duration
			for range 30 {
				s, start := failing(1), time.Now()
				s.retryAfter = "3000"
				if err := listQueues(t.Context(), s.config(r)); err != nil {
					t.Fatal(err)
				}
				longest = max(longest, time.Since(start))
			}
			if longest < ceiling/2 || longest > ceiling {
				t.Errorf("%T: the longest wait is %v", r, longest)
			}
		})
	}
}

func TestAccounting(t *testing.T) {
	for name, tt := range map[string]struct {
		failures, requests int64
		tokens, left       uint
		target             any
	}{
		"a success":      {0, 1, 400, 401, nil},
		"a saved call":   {2, 3, 400, 386, nil},
		"attempts spent": {9, 3, 400, 372, new(*awsretry.MaxAttemptsError)},
		"our refusal":    {9, 2, 20, 6, new(retryquota.QuotaExceededError)},
		"their refusal":  {9, 2, 20, 6, new(awsratelimit.QuotaExceededError)},
	} {
		for _, attached := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				quota := ratelimit.NewTokenRateLimit(500)
				_, _ = quota.GetToken(t.Context(), 500-tt.tokens)
				s, r := failing(tt.failures), retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = quota })
				cfg := s.config(r)
				if attached {
					cfg = s.config(r, r.Attach, r.Attach)
				}
				err := listQueues(t.Context(), cfg)
				if s.requests.Load() != tt.requests || quota.Remaining() != tt.left {
					t.Errorf("%s, attached %v: %d requests left %d tokens", name, attached, s.requests.Load(), quota.Remaining())
				}
				if tt.target == nil && err != nil {
					t.Errorf("%s, attached %v: %v", name, attached, err)
				}
				if tt.target != nil && !errors.As(err, tt.target) {
					t.Errorf("%s, attached %v: got %v, want a %T", name, attached, err, tt.target)
				}
			})
		}
	}
}

// Before v1.37.1, the SDK's loop returns a refusal without the failure that led to it.
func TestARefusalKeepsTheServicesError(t *testing.T) {
	empty := ratelimit.NewTokenRateLimit(0)
	theirs := awsretry.NewStandard(func(o *awsretry.StandardOptions) { o.RateLimiter = empty })
	ours := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter = empty })
	for name, tt := range map[string]struct {
		cfg     aws.Config
		wrapped bool
		printed int
	}{
		"the SDK's own": {failing(1).config(theirs), false, 0},
		"alone":         {failing(1).config(ours), true, 0},
		"attached":      {failing(1).config(ours, ours.Attach), true, 1},
	} {
		err := listQueues(t.Context(), tt.cfg)
		if errors.As(err, new(smithy.APIError)) != tt.wrapped || strings.Count(fmt.Sprint(err), "StatusCode: 503") != tt.printed {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAttachObeysAHeaderThatTheSDKIgnores(t *testing.T) {
	for header, want := range map[string]time.Duration{"3000": 3 * time.Second, "60000": 5 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			var reported time.Duration
			r := retry.NewStandard(func(o *retry.StandardOptions) {
				o.BaseDelay = 0
				o.Observe = func(_ context.Context, e retry.Event) { reported += e.Delay }
			})
			s, start := failing(1), time.Now()
			s.retryAfter = header
			if err := listQueues(t.Context(), s.config(r, r.Attach)); err != nil {
				t.Error(err)
			}
			if reported != want || time.Since(start) != want {
				t.Errorf("took %v with a reported delay of %v, want %v", time.Since(start), reported, want)
			}
		})
	}
}

func TestAttemptTimeoutSparesLongPolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, r := failing(0), retry.NewStandard(func(o *retry.StandardOptions) { o.AttemptTimeout = 200 * time.Millisecond })
		s.latency = time.Second
		ctx, cfg, name := t.Context(), s.config(r, r.Attach), aws.String("name")
		_, receive := sqs.NewFromConfig(cfg).ReceiveMessage(ctx, &sqs.ReceiveMessageInput{QueueUrl: name})
		_, task := sfn.NewFromConfig(cfg).GetActivityTask(ctx, &sfn.GetActivityTaskInput{ActivityArn: name})
		_, activity := swf.NewFromConfig(cfg).PollForActivityTask(ctx, &swf.PollForActivityTaskInput{Domain: name, TaskList: &swftypes.TaskList{Name: name}})
		_, decision := swf.NewFromConfig(cfg).PollForDecisionTask(ctx, &swf.PollForDecisionTaskInput{Domain: name, TaskList: &swftypes.TaskList{Name: name}})
		if err := errors.Join(receive, task, activity, decision); err != nil {
			t.Error(err)
		}
		if err := listQueues(ctx, cfg); !errors.Is(err, context.DeadlineExceeded) || s.requests.Load() != 4+3 {
			t.Errorf("another call: %v, after %d requests in all", err, s.requests.Load())
		}
	})
}

// A step of its own sets the header here, by which Attach learns RetryMaxAttempts.
func TestRetryMaxAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, r := failing(9), retry.NewStandard()
		cfg := s.config(r, r.Attach)
		cfg.RetryMaxAttempts = 5
		var stop *retry.Error
		if err := listQueues(t.Context(), cfg); !errors.As(err, &stop) || stop.Attempts != 5 {
			t.Errorf("got %v, want a stop after 5 attempts", err)
		}
		if n := s.requests.Load(); n != 5 {
			t.Errorf("%d requests", n)
		}
	})
}

func TestHoldingRidesOutARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, r := time.Now(), retry.NewStandard()
		s := &service{latency: 10 * time.Millisecond, status: func(int64) int {
			if at := time.Since(start); at >= 500*time.Millisecond && at < 2*time.Second {
				return http.StatusServiceUnavailable
			}
			return http.StatusOK
		}}
		var (
			wg   sync.WaitGroup
			lost atomic.Int64
		)
		for range 600 {
			wg.Go(func() {
				if listQueues(t.Context(), s.config(r, r.Attach)) != nil {
					lost.Add(1)
				}
			})
			time.Sleep(5 * time.Millisecond)
		}
		wg.Wait()
		if lost.Load() > 15 {
			t.Errorf("%d of the 300 calls that met the restart are lost", lost.Load())
		}
	})
}

func TestAdaptiveResendsThrottles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })
		s := &service{latency: 10 * time.Millisecond, status: func(request int64) int {
			if request <= 5 {
				return http.StatusTooManyRequests
			}
			return http.StatusOK
		}}
		if err := listQueues(t.Context(), s.config(r, r.Attach)); err != nil || s.requests.Load() != 6 {
			t.Errorf("%v after %d requests", err, s.requests.Load())
		}
	})
}
