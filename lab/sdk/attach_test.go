package sdk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/metrics"
	"github.com/aws/smithy-go/middleware"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// reasonOf returns why err's call stopped, or 0.
func reasonOf(err error) retry.Reason {
	if stop, ok := errors.AsType[*retry.Error](err); ok {
		return stop.Reason
	}
	return 0
}

func TestPresigningEarnsNothing(t *testing.T) {
	r := newRig()
	_, _ = r.quota.GetToken(t.Context(), 100)
	client, bucket, key := s3.NewPresignClient(newS3(direct(nil, r, r.Attach))), aws.String("bucket"), aws.String("key")
	_, getErr := client.PresignGetObject(t.Context(), &s3.GetObjectInput{Bucket: bucket, Key: key})
	_, postErr := client.PresignPostObject(t.Context(), &s3.PutObjectInput{Bucket: bucket, Key: key})
	_, stsErr := sts.NewPresignClient(sts.NewFromConfig(direct(nil, r, r.Attach))).PresignGetCallerIdentity(t.Context(), nil)
	if err := errors.Join(getErr, postErr, stsErr); err != nil {
		t.Error(err)
	}
	if r.quota.Remaining() != 400 || len(r.events) != 0 {
		t.Errorf("%d tokens, and the events %s", r.quota.Remaining(), r.story())
	}
}

func TestAnswersThatWereNotSentForEarnNothing(t *testing.T) {
	cache := func(stack *middleware.Stack) error {
		return stack.Deserialize.Add(middleware.DeserializeMiddlewareFunc("Cache", func(context.Context, middleware.DeserializeInput, middleware.DeserializeHandler) (
			middleware.DeserializeOutput, middleware.Metadata, error,
		) {
			return middleware.DeserializeOutput{Result: &dynamodb.ListTablesOutput{}}, middleware.Metadata{}, nil
		}), middleware.Before)
	}
	noCredentials := eachAttempt(func(context.Context) error { return responseError(403, io.EOF) })
	for name, option := range map[string]func(*middleware.Stack) error{"a cache": cache, "a 403 for credentials": noCredentials} {
		r := newRig()
		_, _ = r.quota.GetToken(t.Context(), 100)
		_ = listTables(t.Context(), direct(nil, r, r.Attach, option))
		if r.quota.Remaining() != 400 || len(r.events) != 1 {
			t.Errorf("%s: the events are %s", name, r.story())
		}
	}
}

// exceptionTypes is a MeterProvider that keeps the exception.type of the SDK's error counter.
type exceptionTypes struct {
	metrics.Meter
	seen []string
}

type meterProvider struct{ meter metrics.Meter }

func (p meterProvider) Meter(string, ...metrics.MeterOption) metrics.Meter { return p.meter }

func (e *exceptionTypes) Int64Counter(string, ...metrics.InstrumentOption) (metrics.Int64Counter, error) {
	return e, nil
}

func (e *exceptionTypes) Add(_ context.Context, _ int64, opts ...metrics.RecordMetricOption) {
	var o metrics.RecordMetricOptions
	for _, opt := range opts {
		opt(&o)
	}
	if name, ok := o.Properties.Get("exception.type").(string); ok {
		e.seen = append(e.seen, name)
	}
}

func TestTheSDKsErrorMetricIsUnchanged(t *testing.T) {
	for name, tt := range map[string]struct {
		failure error
		tokens  uint
	}{
		"an API error":  {responseError(503, &smithy.GenericAPIError{Code: "Busy"}), 500},
		"a timeout":     {fmt.Errorf("slow: %w", context.DeadlineExceeded), 500},
		"a fatal error": {io.EOF, 500},
		"a refusal":     {context.DeadlineExceeded, 14},
	} {
		types := func(r aws.Retryer, options ...func(*middleware.Stack) error) []string {
			meter := &exceptionTypes{Meter: metrics.NopMeterProvider{}.Meter("")}
			cfg := direct(nil, r, append(options, eachAttempt(func(context.Context) error { return tt.failure }))...)
			_, _ = dynamodb.NewFromConfig(cfg, func(o *dynamodb.Options) { o.MeterProvider = meterProvider{meter} }).ListTables(t.Context(), nil)
			return meter.seen
		}
		r := newRig(func(o *retry.StandardOptions) { o.RateLimiter = ratelimit.NewTokenRateLimit(tt.tokens) })
		got, want := types(r, r.Attach), types(sdkRetryer(awsratelimit.NewTokenRateLimit(tt.tokens), 0))
		if len(want) == 0 || !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

// The STS client adds IDPCommunicationError, a 400, to whatever retryer it is given.
func TestCodesThatTheClientAdds(t *testing.T) {
	idpDown := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, "<ErrorResponse><Error><Code>IDPCommunicationError</Code></Error></ErrorResponse>")
	})
	for way, events := range map[string]int{"alone": 2, "attached": 3} {
		r := newRig()
		_, err := sts.NewFromConfig(direct(idpDown, r, attachments(r.Standard)[way]...)).AssumeRoleWithWebIdentity(t.Context(), &sts.AssumeRoleWithWebIdentityInput{
			RoleArn: aws.String("arn"), RoleSessionName: aws.String("name"), WebIdentityToken: aws.String("token"),
		})
		if !errors.As(err, new(*awsretry.MaxAttemptsError)) {
			t.Errorf("%s: %v", way, err)
		}
		if len(r.events) != events || r.quota.Remaining() != 472 {
			t.Errorf("%s: %d tokens, and the events %s", way, r.quota.Remaining(), r.story())
		}
		for _, e := range r.events {
			if e.Class != retry.Transient {
				t.Errorf("%s: %+v", way, e)
			}
		}
	}
}

func TestWithAsAnOperationsRetryer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(), time.Now()
		db := dynamodb.NewFromConfig(direct(slow(time.Minute, scripted(ok)), r, r.Attach))
		_, err := db.ListTables(t.Context(), nil, func(o *dynamodb.Options) {
			o.Retryer = r.With(func(o *retry.StandardOptions) {
				o.MaxAttempts, o.AttemptTimeout, o.Backoff = 5, time.Second, backoff(time.Second)
			})
		})
		if reasonOf(err) != retry.AttemptsSpent || time.Since(start) != 9*time.Second {
			t.Errorf("%v after %v", err, time.Since(start))
		}
		if !strings.HasSuffix(r.story(), "5 stopped attempts_spent 444; ") {
			t.Errorf("the events are %s", r.story())
		}
		if _, err := db.ListTables(t.Context(), nil); err != nil {
			t.Errorf("the next call kept the options: %v", err)
		}
	})
}

func TestRetriesCanBeTurnedOffForAnOperation(t *testing.T) {
	for name, off := range map[string]func(*dynamodb.Options){
		"NopRetryer":       func(o *dynamodb.Options) { o.Retryer = aws.NopRetryer{} },
		"RetryMaxAttempts": func(o *dynamodb.Options) { o.RetryMaxAttempts = 1 },
		"removing the step": func(o *dynamodb.Options) {
			o.APIOptions = append(o.APIOptions, func(stack *middleware.Stack) error {
				_, err := stack.Finalize.Remove("Retry")
				return err
			})
		},
	} {
		s, r := scripted(busy), newRig()
		ctx, gaveUp := retry.Watch(t.Context())
		_, err := dynamodb.NewFromConfig(direct(s, r, r.Attach, afterEachAttempt(retry.Progress))).ListTables(ctx, nil, off)
		if err == nil || s.requests() != 1 {
			t.Errorf("%s: %v after %d requests", name, err, s.requests())
		}
		if gaveUp() {
			t.Errorf("%s: the call counts as having given up", name)
		}
	}
}

func TestWatch(t *testing.T) {
	for name, tt := range map[string]struct {
		script          []reply
		cost            uint
		alone, attached bool
	}{
		"attempts spent": {[]reply{busy}, 14, false, true},
		"quota exceeded": {[]reply{busy}, 501, false, false},
		"saved":          {[]reply{busy, ok}, 14, false, false},
		"fatal":          {[]reply{busy, denied}, 14, false, false},
	} {
		for way, want := range map[string]bool{"alone": tt.alone, "attached": tt.attached} {
			r := newRig(func(o *retry.StandardOptions) { o.RetryCost = tt.cost })
			ctx, gaveUp := retry.Watch(t.Context())
			if err := listTables(ctx, direct(scripted(tt.script...), r, attachments(r.Standard)[way]...)); gaveUp() != want {
				t.Errorf("%s, %s: gave up is %v after %v", name, way, gaveUp(), err)
			}
		}
	}
}

func TestConflicts(t *testing.T) {
	const code = "TransactionConflictException"
	byClassify := newRig(func(o *retry.StandardOptions) {
		o.Classify = func(err error) retry.Class {
			if api, ok := errors.AsType[smithy.APIError](err); ok && api.ErrorCode() == code {
				return retry.Conflict
			}
			return retry.Classify(err)
		}
	})
	byMark, mark := newRig(), afterEachAttempt(func(err error) error { return retry.Mark(err, retry.Conflict) })
	for r, options := range map[*rig][]func(*middleware.Stack) error{byClassify: {byClassify.Attach}, byMark: {byMark.Attach, mark}} {
		_, _ = r.quota.GetToken(t.Context(), 500)
		err := listTables(t.Context(), direct(scripted(reply{400, code}), r, options...))
		if want := "1 retrying none 1; 2 retrying none 1; 3 stopped attempts_spent 1; "; r.story() != want || !errors.As(err, new(*awsretry.MaxAttemptsError)) {
			t.Errorf("%v, with the events %s", err, r.story())
		}
	}
}

// Progress restarts the count of attempts as it does under Do, though the SDK's loop keeps its own.
func TestProgressFromAMiddleware(t *testing.T) {
	partly := reply{400, "Partly"}
	progress := afterEachAttempt(func(err error) error {
		if api, ok := errors.AsType[smithy.APIError](err); ok && api.ErrorCode() == partly.code {
			return retry.Progress(err)
		}
		return err
	})
	for name, tt := range map[string]struct {
		script []reply
		reason retry.Reason
	}{
		"only progress":         {[]reply{partly, partly, partly, partly, partly, ok}, 0},
		"failures on each side": {[]reply{busy, busy, partly, busy, partly, busy, ok}, 0},
		"progress ends":         {[]reply{busy, busy, partly, busy, busy}, retry.AttemptsSpent},
	} {
		s, r := scripted(tt.script...), newRig()
		_, err := dynamodb.NewFromConfig(direct(s, r, r.Attach, progress)).ListTables(t.Context(), &dynamodb.ListTablesInput{Limit: aws.Int32(7)})
		if (err == nil) != (tt.reason == 0) || reasonOf(err) != tt.reason {
			t.Errorf("%s: got %v, want the reason %v", name, err, tt.reason)
		}
		if s.requests() != len(tt.script) {
			t.Errorf("%s: %d requests", name, s.requests())
		}
		for i, body := range s.bodies {
			if string(body) != `{"Limit":7}` {
				t.Errorf("%s: attempt %d sent %q", name, i+1, body)
			}
		}
	}
}

func TestResendsObeyTheServersWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, r, start := scripted(busy, ok), newRig(), time.Now()
		s.header.Set("X-Amz-Retry-After", "2000")
		err := listTables(t.Context(), direct(s, r, r.Attach, afterEachAttempt(retry.Progress)))
		if err != nil {
			t.Error(err)
		}
		if took := time.Since(start); took < 2*time.Second || took > 2400*time.Millisecond {
			t.Errorf("took %v", took)
		}
	})
}

func TestTheSDKsLoopDoesNotSeeResends(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, r := scripted(throttled, throttled, busy, ok), newRig(adaptive)
		var headers []string
		server := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			headers = append(headers, req.Header.Get("Amz-Sdk-Request"))
			s.ServeHTTP(w, req)
		})
		out, err := dynamodb.NewFromConfig(direct(slow(time.Millisecond, server), r, r.Attach)).ListTables(t.Context(), nil)
		if err != nil {
			t.Fatal(err)
		}
		const first, second = "attempt=1; max=3", "attempt=2; max=3"
		seen, _ := awsretry.GetAttemptResults(out.ResultMetadata)
		if !slices.Equal(headers, []string{first, first, first, second}) {
			t.Errorf("the headers are %q", headers)
		}
		if len(seen.Results) != 2 || len(r.events) != 4 {
			t.Errorf("the SDK saw %d attempts, and the events are %s", len(seen.Results), r.story())
		}
	})
}

// DynamoDB's client finds this fault while it reads a 200.
func TestAWrongChecksumIsRetried(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Minute} {
		s, r := scripted(ok), newRig(func(o *retry.StandardOptions) { o.AttemptTimeout = timeout })
		s.header.Set("X-Amz-Crc32", "1")
		if err := listTables(t.Context(), direct(s, r, r.Attach)); reasonOf(err) != retry.AttemptsSpent || r.quota.Remaining() != 472 {
			t.Errorf("AttemptTimeout %v: %v, with the events %s", timeout, err, r.story())
		}
	}
}

// A restart is what became of calls at 200 a second for 3 s, to a service that was down for 1.5 s of them.
type restart struct{ lost, held, staleSignatures atomic.Int64 }

func runRestart(t *testing.T, way string, maxHold time.Duration, maxAttempts int) *restart {
	result := new(restart)
	synctest.Test(t, func(t *testing.T) {
		start, up, down := time.Now(), scripted(ok), scripted(busy)
		server := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("X-Amz-Date") != time.Now().UTC().Format("20060102T150405Z") {
				result.staleSignatures.Add(1)
			}
			s := up
			if at := time.Since(start); at >= 500*time.Millisecond && at < 2*time.Second {
				s = down
			}
			slow(10*time.Millisecond, s)(w, r)
		})
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			o.MaxHold = maxHold
			o.Observe = func(_ context.Context, e retry.Event) {
				if e.Held > time.Second && e.Outcome == retry.Succeeded {
					result.held.Add(1)
				}
			}
		})
		cfg := direct(server, r, attachments(r)[way]...)
		cfg.RetryMaxAttempts = maxAttempts
		db := dynamodb.NewFromConfig(cfg)
		var wg sync.WaitGroup
		for range 600 {
			wg.Go(func() {
				if _, err := db.ListTables(t.Context(), nil); err != nil {
					result.lost.Add(1)
				}
			})
			time.Sleep(5 * time.Millisecond)
		}
		wg.Wait()
	})
	return result
}

func TestHoldingRidesOutARestart(t *testing.T) {
	without, alone := runRestart(t, "attached", 0, 0).lost.Load(), runRestart(t, "alone", 2*time.Second, 0).lost.Load()
	if min(without, alone) < 250 {
		t.Fatalf("only %d calls are lost without holding, and %d without Attach", without, alone)
	}
	// With two attempts, each probe that fails is a call's last.
	for maxAttempts, limit := range map[int]int64{0: without / 20, 5: without / 20, 2: without / 5} {
		got := runRestart(t, "attached", 2*time.Second, maxAttempts)
		t.Logf("RetryMaxAttempts %d: %d calls lost, and %d without holding", maxAttempts, got.lost.Load(), without)
		if got.lost.Load() > limit || got.held.Load() == 0 {
			t.Errorf("RetryMaxAttempts %d: %d lost, %d held for over a second", maxAttempts, got.lost.Load(), got.held.Load())
		}
		if n := got.staleSignatures.Load(); n > 0 {
			t.Errorf("RetryMaxAttempts %d: %d stale signatures", maxAttempts, n)
		}
	}
}

// Holding drops no attempt, and RetryMaxAttempts still counts them.
func TestHoldingInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.MaxAttempts = ratelimit.None, 9 })
		s := scripted(busy)
		cfg := direct(slow(10*time.Millisecond, s), r, r.Attach)
		cfg.RetryMaxAttempts = 2
		db := dynamodb.NewFromConfig(cfg)
		var wg sync.WaitGroup
		for range 200 {
			wg.Go(func() {
				_, err := db.ListTables(t.Context(), nil)
				stop, ok := errors.AsType[*retry.Error](err)
				if !ok || stop.Attempts != 2 {
					t.Errorf("got %v, want a stop after 2 attempts", err)
				}
				if !errors.As(err, new(smithy.APIError)) || !errors.As(err, new(*awsretry.MaxAttemptsError)) {
					t.Errorf("the SDK's errors are not in %v", err)
				}
			})
			time.Sleep(20 * time.Millisecond)
		}
		wg.Wait()
		if s.requests() != 400 {
			t.Errorf("the server saw %d requests", s.requests())
		}
	})
}

// These errors are values, and the second cannot be compared.
type (
	codeError  int
	codesError []int
)

func (codeError) Error() string         { return "one code" }
func (codeError) RetryableError() bool  { return true }
func (codesError) Error() string        { return "some codes" }
func (codesError) RetryableError() bool { return true }

// The SDK asks for the delay with nothing but the error.
func TestTheLoopSleepsForTheReportedDelay(t *testing.T) {
	for _, failure := range []error{responseError(503, io.EOF), codeError(1), codesError{1}} {
		synctest.Test(t, func(t *testing.T) {
			r, start := newRig(func(o *retry.StandardOptions) { o.Backoff, o.MaxHold = nil, 0 }), time.Now()
			err := listTables(t.Context(), direct(scripted(ok), r, r.Attach, afterEachAttempt(func(error) error { return failure })))
			took, reported := time.Since(start), r.events[0].Delay+r.events[1].Delay
			if reasonOf(err) != retry.AttemptsSpent {
				t.Errorf("%T: %v", failure, err)
			}
			if took == 0 || took != reported {
				t.Errorf("%T: took %v, with delays of %v", failure, took, reported)
			}
		})
	}
}

type tracked struct{ error }

// The retryer keeps an attempt's error while the SDK asks for its delay, and no longer.
func TestNoErrorOutlivesItsCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var made []weak.Pointer[tracked]
		fail := afterEachAttempt(func(error) error {
			err := &tracked{io.EOF}
			made = append(made, weak.Make(err))
			return retry.Mark(err, retry.Transient)
		})
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.Backoff = backoff(time.Second) })
		refusing := r.With(func(o *retry.StandardOptions) { o.RetryCost = 1e6 })
		for _, retryer := range []aws.Retryer{r, refusing, awsretry.AddWithMaxBackoffDelay(r, time.Millisecond)} {
			for _, operation := range operations {
				cfg := direct(scripted(ok), retryer, r.Attach, fail)
				canceled, cancel := context.WithCancel(t.Context())
				time.AfterFunc(time.Second/2, cancel)
				_ = operation(canceled, cfg)
				hurried, cancel := context.WithTimeout(t.Context(), time.Second/2)
				_ = operation(hurried, cfg)
				cancel()
				_ = operation(t.Context(), cfg)
			}
		}
		time.Sleep(time.Minute)
		runtime.GC()
		kept := slices.DeleteFunc(slices.Clone(made), func(p weak.Pointer[tracked]) bool { return p.Value() == nil })
		if len(made) < 27 || len(kept) > 0 {
			t.Errorf("%d of %d errors are kept", len(kept), len(made))
		}
		runtime.KeepAlive(r)
	})
}

// What Attach's doc comment says that our retryer cannot do without Attach.
func TestWithoutAttach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(func(o *retry.StandardOptions) { o.Backoff, o.AttemptTimeout = backoff(time.Hour), time.Second }), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := listTables(ctx, direct(slow(2*time.Second, scripted(busy)), r))
		if !errors.As(r.events[0].Err, new(smithy.APIError)) {
			t.Errorf("AttemptTimeout applied: %v", r.events[0].Err)
		}
		if time.Since(start) != time.Minute || r.quota.Remaining() != 486 {
			t.Errorf("a backoff past the deadline: %v after %v, with %d tokens", err, time.Since(start), r.quota.Remaining())
		}
	})

	r := newRig()
	_, err := newS3(direct(scripted(busy), r, v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware)).PutObject(t.Context(), &s3.PutObjectInput{
		Bucket: aws.String("bucket"), Key: aws.String("key"), Body: io.MultiReader(strings.NewReader("a")), ContentLength: aws.Int64(1),
	}, func(o *s3.Options) { o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired })
	if err == nil || errors.As(err, new(smithy.APIError)) {
		t.Errorf("a stream: %v", err)
	}
	if r.quota.Remaining() != 486 {
		t.Errorf("a stream: %d tokens", r.quota.Remaining())
	}
}

// Two warnings: that of package ratelimit's comment, and one of docs/aws-sdk.md.

func TestOurQuotaErrorDoesNotMatchTheSDKsOwn(t *testing.T) {
	for quota, wantOurs := range map[awsretry.RateLimiter]bool{awsratelimit.NewTokenRateLimit(0): false, ratelimit.NewTokenRateLimit(0): true} {
		err := listTables(t.Context(), direct(scripted(busy), sdkRetryer(quota, 0)))
		if !errors.As(err, new(awsratelimit.QuotaExceededError)) || errors.As(err, new(retryquota.QuotaExceededError)) != wantOurs {
			t.Errorf("%T: %v", quota, err)
		}
	}
}

func TestAddWithMaxBackoffDelayReplacesOurBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := newRig(func(o *retry.StandardOptions) { o.Backoff = backoff(time.Hour) }), time.Now()
		err := listTables(t.Context(), direct(scripted(busy, ok), awsretry.AddWithMaxBackoffDelay(r, time.Second), r.Attach))
		if err != nil || time.Since(start) > time.Second {
			t.Errorf("%v after %v", err, time.Since(start))
		}
		if r.events[0].Delay != time.Hour {
			t.Errorf("the reported delay is %v", r.events[0].Delay)
		}
	})
}
