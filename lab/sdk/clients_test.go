package sdk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	dynamodbtypes "github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func sdkRetryer(quota awsretry.RateLimiter, delay time.Duration) aws.Retryer {
	return awsretry.NewStandard(func(o *awsretry.StandardOptions) { o.RateLimiter, o.Backoff = quota, backoff(delay) })
}

// attachments are the two ways to use our retryer.
func attachments(r *retry.Standard) map[string][]func(*middleware.Stack) error {
	return map[string][]func(*middleware.Stack) error{"alone": nil, "attached": {r.Attach}}
}

// The script has no fatal answers, whose accounting departs from the SDK's.
func TestSameRequestsAndBalancesAsTheSDK(t *testing.T) {
	script := []reply{busy, throttled, ok}
	for rng := seeded(3); len(script) < 400; {
		script = append(script, pick(rng, ok, ok, busy, busy, busy, throttled, reply{429, ""}))
	}
	for name, operation := range operations {
		run := func(use func(*service, *ratelimit.Elastic) aws.Config) (story string) {
			s := newService(t, script...)
			quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Window, o.Trickle = time.Hour, 0 })
			cfg := use(s, quota)
			for range 100 {
				err := operation(t.Context(), cfg)
				story += fmt.Sprintln(s.requests(), quota.Remaining(), err == nil, errors.As(err, new(retryquota.QuotaExceededError)))
			}
			return story
		}
		want := run(func(s *service, quota *ratelimit.Elastic) aws.Config { return s.config(sdkRetryer(quota, 0)) })
		if !strings.HasPrefix(want, "3 486 true false\n") || !strings.Contains(want, "false true") {
			t.Fatalf("%s: the script shows no recovery, or no refusal:\n%s", name, want)
		}
		for _, way := range []string{"alone", "attached"} {
			if got := run(func(s *service, quota *ratelimit.Elastic) aws.Config {
				r := newRig(func(o *retry.StandardOptions) { o.RateLimiter = quota })
				return s.config(r, attachments(r.Standard)[way]...)
			}); got != want {
				t.Errorf("%s, %s:\n%s\nwant\n%s", name, way, got, want)
			}
		}
	}
}

func TestErrorsCanBeTakenApart(t *testing.T) {
	r := newRig(func(o *retry.StandardOptions) { o.ThrottlingRetryCost = 501 })
	for way, options := range attachments(r.Standard) {
		err := listTables(t.Context(), newService(t, reply{400, "ProvisionedThroughputExceededException"}).config(r, options...))
		var theirs awsratelimit.QuotaExceededError
		for _, target := range []any{new(*dynamodbtypes.ProvisionedThroughputExceededException), new(retryquota.QuotaExceededError), &theirs, new(*retry.Error)} {
			if !errors.As(err, target) {
				t.Errorf("%s: no %T in %v", way, target, err)
			}
		}
		if theirs.Requested != 501 || strings.Count(err.Error(), "ProvisionedThroughputExceededException") != 1 {
			t.Errorf("%s: %+v in %v", way, theirs, err)
		}

		err = listTables(t.Context(), newService(t, busy).config(r, options...))
		if !errors.As(err, new(*awsretry.MaxAttemptsError)) || !errors.As(err, new(smithy.APIError)) {
			t.Errorf("%s: %v", way, err)
		}
	}
}

func TestEvents(t *testing.T) {
	for _, tt := range []struct {
		script          []reply
		alone, attached string
	}{
		{[]reply{ok}, "0 succeeded none 500; ", "1 succeeded none 500; "},
		{[]reply{denied}, "", "1 failed none 500; "},
		{[]reply{throttled, ok}, "0 retrying none 495; 0 succeeded none 500; ", "1 retrying none 495; 2 succeeded none 500; "},
		{[]reply{busy}, "0 retrying none 486; 0 retrying none 472; ", "1 retrying none 486; 2 retrying none 472; 3 stopped attempts_spent 472; "},
	} {
		for way, want := range map[string]string{"alone": tt.alone, "attached": tt.attached} {
			r := newRig()
			_ = listTables(t.Context(), newService(t, tt.script...).config(r, attachments(r.Standard)[way]...))
			if got := r.story(); got != want {
				t.Errorf("%v, %s: got %q, want %q", tt.script, way, got, want)
			}
		}
	}
}

// afterBuying calls bought when a retry has been paid for.
type afterBuying struct {
	*ratelimit.TokenRateLimit
	bought func()
}

func (a afterBuying) GetToken(ctx context.Context, cost uint) (func() error, error) {
	defer a.bought()
	return a.TokenRateLimit.GetToken(ctx, cost)
}

func TestCancelingDuringBackoff(t *testing.T) {
	for name, operation := range operations {
		for way, want := range map[string]uint{"attached": 500, "the SDK's own": 10} {
			s, quota := newService(t, busy), ratelimit.NewTokenRateLimit(500)
			for range 100 {
				ctx, cancel := context.WithCancel(t.Context())
				cfg := s.config(sdkRetryer(afterBuying{quota, cancel}, time.Hour))
				if way == "attached" {
					r := newRig(func(o *retry.StandardOptions) {
						o.RateLimiter, o.Backoff = afterBuying{quota, cancel}, backoff(time.Hour)
					})
					cfg = s.config(r, r.Attach)
				}
				err := operation(ctx, cfg)
				if way == "attached" {
					if !errors.Is(err, context.Canceled) || !errors.As(err, new(*aws.RequestCanceledError)) {
						t.Fatalf("%s: the cancellation is not in %v", name, err)
					}
					if !errors.As(err, new(smithy.APIError)) {
						t.Fatalf("%s: the service's error is not in %v", name, err)
					}
				}
				cancel()
			}
			if got := quota.Remaining(); got != want {
				t.Errorf("%s, %s: %d tokens are left, want %d", name, way, got, want)
			}
		}
	}
}

func TestAttachedDeadline(t *testing.T) {
	for header, wantWait := range map[string]time.Duration{"": 4 * time.Second, "3000": 3 * time.Second, "60000": 0} {
		s := scripted(busy)
		s.header.Set("X-Amz-Retry-After", header)
		synctest.Test(t, func(t *testing.T) {
			r, start := newRig(func(o *retry.StandardOptions) { o.Backoff, o.MaxAttempts = backoff(2*time.Second), 10 }), time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			err := listTables(ctx, direct(s, r, r.Attach))
			var reported time.Duration
			for _, e := range r.events {
				reported += e.Delay
			}
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("header %q: %v", header, err)
			}
			if time.Since(start) != wantWait || reported != wantWait {
				t.Errorf("header %q: took %v with delays of %v, want %v", header, time.Since(start), reported, wantWait)
			}
			if r.quota.Remaining() != uint(500-14*(s.requests()-1)) {
				t.Errorf("header %q: %d tokens after %d requests", header, r.quota.Remaining(), s.requests())
			}
		})
	}
}

func TestLongPollingBacksOffWhenRefused(t *testing.T) {
	s := scripted(busy)
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.Backoff, o.RetryCost = backoff(time.Second), 501 })
		for way, options := range attachments(r.Standard) {
			start := time.Now()
			if err := receive(t.Context(), direct(s, r, options...)); !errors.As(err, new(retryquota.QuotaExceededError)) || time.Since(start) != time.Second {
				t.Errorf("%s: %v after %v", way, err, time.Since(start))
			}
		}
	})
}

func TestLongPollStopsAtOnceForADeadline(t *testing.T) {
	s := scripted(busy)
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(func(o *retry.StandardOptions) { o.Backoff = backoff(time.Minute) }), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := receive(ctx, direct(s, r, r.Attach)); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != 0 {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

// eachAttempt is an API option that runs step for each attempt, and fails it if step does.
func eachAttempt(step func(context.Context) error) func(*middleware.Stack) error {
	return func(stack *middleware.Stack) error {
		return stack.Finalize.Insert(middleware.FinalizeMiddlewareFunc("Mine", func(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
			out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
		) {
			if err := step(ctx); err != nil {
				return out, metadata, err
			}
			return next.HandleFinalize(ctx, in)
		}), "Retry", middleware.After)
	}
}

func TestStepsAddedAfterAttach(t *testing.T) {
	s := scripted(ok)
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(), time.Now()
		breaker := eachAttempt(func(context.Context) error { return retry.After(io.EOF, time.Second) })
		err := listTables(t.Context(), direct(s, r, r.Attach, breaker))
		if want := "1 retrying none 495; 2 retrying none 490; 3 stopped attempts_spent 490; "; r.story() != want {
			t.Errorf("the events are %s", r.story())
		}
		if !errors.Is(err, io.EOF) || time.Since(start) < 2*time.Second {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

// As a credentials client does, which shares the retryer and has a loop of its own.
func TestNestedLoopIsNotTakenForTheCall(t *testing.T) {
	r := newRig()
	nested := eachAttempt(func(ctx context.Context) error {
		_, err := r.GetRetryToken(ctx, context.DeadlineExceeded)
		return err
	})
	err := listTables(t.Context(), newService(t, ok).config(r, r.Attach, nested))
	if want := "0 retrying none 486; 1 succeeded none 487; "; err != nil || r.story() != want {
		t.Errorf("%v, with the events %s", err, r.story())
	}
}

func TestQueueingCountsUnderAttach(t *testing.T) {
	s := scripted(busy)
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = time.Hour })
		_, _ = quota.GetToken(t.Context(), 500)
		r, start := newRig(func(o *retry.StandardOptions) { o.RateLimiter, o.Backoff = quota, backoff(4*time.Second) }), time.Now()
		// The second retry is paid for after 28 s, and keeps half of its backoff.
		if err := listTables(t.Context(), direct(s, r, r.Attach)); time.Since(start) != 30*time.Second {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestClockSkewIsStillCorrected(t *testing.T) {
	s, r := newService(t, reply{403, "InvalidSignatureException"}, ok), newRig()
	s.header.Set("Date", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))
	if err := listTables(t.Context(), s.config(r, r.Attach)); err != nil || r.events[0].Class != retry.Transient {
		t.Errorf("%v, after %+v", err, r.events[0])
	}
}

func TestUploads(t *testing.T) {
	data := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	put := func(cfg aws.Config, body io.Reader, optFns ...func(*s3.Options)) error {
		_, err := newS3(cfg).PutObject(t.Context(), &s3.PutObjectInput{
			Bucket: aws.String("bucket"), Key: aws.String("key"), Body: body, ContentLength: aws.Int64(int64(len(data))),
		}, optFns...)
		return err
	}
	r := newRig()
	for way, options := range attachments(r.Standard) {
		s := newService(t, busy, reply{503, "SlowDown"}, ok)
		if err := put(s.config(r, options...), bytes.NewReader(data)); err != nil || s.requests() != 3 {
			t.Fatalf("%s: %v after %d requests", way, err, s.requests())
		}
		for i, body := range s.bodies {
			if !bytes.Equal(body, data) {
				t.Errorf("%s: attempt %d sent other bytes", way, i+1)
			}
		}
	}

	s, r := newService(t, busy), newRig()
	err := put(s.config(r, r.Attach, v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware), io.MultiReader(bytes.NewReader(data)), func(o *s3.Options) {
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
	})
	if !errors.As(err, new(smithy.APIError)) || r.story() != "1 stopped not_replayable 500; " {
		t.Errorf("a stream: %v, with events %s", err, r.story())
	}
}

func TestDoAroundTheSDKAddsNoAttempts(t *testing.T) {
	ours := newRig()
	for name, tt := range map[string]struct {
		retryer  aws.Retryer
		requests int
	}{
		"attempts spent":  {sdkRetryer(awsratelimit.None, 0), 3},
		"the SDK's quota": {sdkRetryer(awsratelimit.NewTokenRateLimit(14), 0), 2},
		"our quota":       {sdkRetryer(ratelimit.NewTokenRateLimit(14), 0), 2},
		"no retryer":      {aws.NopRetryer{}, 3},
		"one attempt":     {awsretry.AddWithMaxAttempts(ours, 1), 1},
		"our retryer":     {ours, 3},
	} {
		s := newService(t, busy)
		_, err := retry.Do(t.Context(), newRig().Standard, func(ctx context.Context) (int, error) { return 0, listTables(ctx, s.config(tt.retryer)) })
		if err == nil || s.requests() != tt.requests {
			t.Errorf("%s: %v after %d requests, want %d", name, err, s.requests(), tt.requests)
		}
	}
}

func TestTwoLayersStayWithinTwoQuotas(t *testing.T) {
	s, outer, inner := newService(t, busy), newRig(), newRig()
	cfg := s.config(outer, outer.Attach)
	cfg.HTTPClient = &http.Client{Transport: retryhttp.NewTransport(s.Client().Transport, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return inner.Standard }
	})}
	var wg sync.WaitGroup
	for range 10 {
		wg.Go(func() {
			for range 30 {
				_ = operations["S3"](t.Context(), cfg)
			}
		})
	}
	wg.Wait()
	if s.requests() != 300+2*35 {
		t.Errorf("%d requests for 300 calls", s.requests())
	}
}

// What docs/aws-sdk.md says of the SDK.
func TestWhatTheSDKDoesAroundARetryer(t *testing.T) {
	requests := func(change func(*aws.Config)) int {
		s := newService(t, busy)
		cfg := s.config(nil)
		change(&cfg)
		_ = listTables(t.Context(), cfg)
		return s.requests()
	}
	if n := requests(func(*aws.Config) {}); n != 4 {
		t.Errorf("DynamoDB's own default is %d attempts", n)
	}
	r := newRig()
	if n := requests(func(cfg *aws.Config) {
		cfg.Retryer, cfg.RetryMaxAttempts = func() aws.Retryer { return r }, 5
		cfg.APIOptions = append(cfg.APIOptions, r.Attach)
	}); n != 5 {
		t.Errorf("RetryMaxAttempts 5 gave %d attempts", n)
	}

	// The credentials endpoint is a loopback server, and nothing else is configured.
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	endpoint := newService(t, busy)
	t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", endpoint.URL)
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_MAX_ATTEMPTS", "7")
	r = newRig()
	cfg, err := config.LoadDefaultConfig(t.Context(), config.WithRegion("us-east-1"), config.WithRetryer(func() aws.Retryer { return r }),
		config.WithSharedConfigFiles([]string{}), config.WithSharedCredentialsFiles([]string{}))
	if err != nil {
		t.Fatal(err)
	}
	if n := dynamodb.NewFromConfig(cfg).Options().Retryer.MaxAttempts(); n != 3 {
		t.Errorf("config.WithRetryer kept AWS_MAX_ATTEMPTS: %d attempts", n)
	}
	if _, err := cfg.Credentials.Retrieve(t.Context()); err == nil || r.quota.Remaining() != 472 {
		t.Errorf("the credentials client left %d tokens: %v", r.quota.Remaining(), err)
	}
}
