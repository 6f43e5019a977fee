package adapters

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
	"github.com/retryquota/retryquota/retryhttp"
)

// A fuse makes one of a user's callbacks panic, at its nth use.
type fuse struct {
	callback string
	nth      int
	uses     int
}

func (f *fuse) use(callback string) {
	if callback != f.callback {
		return
	}
	if f.uses++; f.uses == f.nth {
		panic(f)
	}
}

func (f *fuse) GetToken(context.Context, uint) (func() error, error) {
	f.use("GetToken")
	return func() error { f.use("release"); return nil }, nil
}

func (f *fuse) AddTokens(uint) error { f.use("AddTokens"); return nil }

func (f *fuse) BackoffDelay(int, error) (time.Duration, error) { f.use("Backoff"); return second, nil }

// retryer returns a retryer with two slots, all of whose callbacks go through f.
func (f *fuse) retryer(adaptive bool) *retry.Standard {
	return retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxInFlight, o.Adaptive, o.AttemptTimeout, o.MaxHold = 2, adaptive, second, 0
		o.RateLimiter, o.Backoff = f, f
		o.Observe = func(context.Context, retry.Event) { f.use("Observe") }
		o.Classify = func(err error) retry.Class { f.use("Classify"); return retry.Classify(err) }
	})
}

// wantSlotsBack runs call, which f must make panic, and then requires just two of r's slots to be free.
func (f *fuse) wantSlotsBack(t *testing.T, r *retry.Standard, call func()) {
	t.Helper()
	func() {
		defer func() {
			if got := recover(); got != f {
				t.Errorf("the call ended with %v, not with the callback's panic", got)
			}
		}()
		call()
	}()
	ctx, cancel := context.WithTimeout(t.Context(), second)
	defer cancel()
	for slot := 1; slot <= 3; slot++ {
		other := r.Begin(ctx)
		defer other.Abandon()
		if free := other.Wait() == nil; free != (slot <= 2) {
			t.Errorf("slot %d of 2 is free: %v", slot, free)
		}
	}
}

// checkPanics has each of the retryer's callbacks panic under one adapter. The call's context never ends.
func checkPanics(t *testing.T, call adapter) {
	twoRetries := []reply{busy, reset, ok}
	for _, tt := range []struct {
		fuse   fuse
		script []reply
	}{
		{fuse{callback: "Observe", nth: 1}, twoRetries},
		{fuse{callback: "Observe", nth: 3}, twoRetries},
		{fuse{callback: "Classify", nth: 1}, twoRetries},
		{fuse{callback: "Backoff", nth: 2}, twoRetries},
		{fuse{callback: "GetToken", nth: 2}, twoRetries},
		{fuse{callback: "release", nth: 1}, twoRetries},
		{fuse{callback: "AddTokens", nth: 1}, []reply{ok}},
	} {
		for _, adaptive := range []bool{false, true} {
			t.Run(fmt.Sprintf("a panic in %s %d frees the slot, Adaptive %v", tt.fuse.callback, tt.fuse.nth, adaptive), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					f := tt.fuse
					r := f.retryer(adaptive)
					f.wantSlotsBack(t, r, func() { _ = call(context.Background(), t, r, &server{script: tt.script}) })
				})
			})
		}
	}
}

// RoundTrip makes f a base that answers 503, until it panics.
func (f *fuse) RoundTrip(*http.Request) (*http.Response, error) {
	f.use("send")
	return &http.Response{StatusCode: http.StatusServiceUnavailable, Header: http.Header{}, Body: http.NoBody}, nil
}

// conn returns a gRPC client whose every attempt fails beneath r, until f panics. It never connects.
func (f *fuse) conn(t *testing.T, r *retry.Standard) health.HealthClient {
	send := func() error { f.use("send"); return status.Error(codes.Unavailable, "") }
	conn, err := grpc.NewClient("passthrough:///unused", append(retrygrpc.DialOptions(r),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(retrygrpc.Repeatable()),
		grpc.WithChainUnaryInterceptor(func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
			return send()
		}),
		grpc.WithChainStreamInterceptor(func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, grpc.Streamer, ...grpc.CallOption) (grpc.ClientStream, error) {
			return nil, send()
		}),
	)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return health.NewHealthClient(conn)
}

func TestPanicWhileSendingFreesTheSlot(t *testing.T) {
	ctx := context.Background()
	for name, call := range map[string]func(*testing.T, *retry.Standard, *fuse){
		"HTTP": func(_ *testing.T, r *retry.Standard, f *fuse) {
			client := &http.Client{Transport: retryhttp.NewTransport(f, func(o *retryhttp.Options) {
				o.Retryer = func(string) *retry.Standard { return r }
			})}
			if resp, err := client.Get("http://api.test/"); err == nil {
				_ = resp.Body.Close()
			}
		},
		"SDK": func(_ *testing.T, r *retry.Standard, f *fuse) {
			_, _ = dynamodb.New(dynamodb.Options{
				Region: "us-east-1", BaseEndpoint: aws.String("http://dynamodb.test"), Credentials: aws.AnonymousCredentials{},
				HTTPClient: smithyhttp.ClientDoFunc(f.RoundTrip), Retryer: r,
			}, dynamodb.WithAPIOptions(r.Attach)).ListTables(ctx, nil)
		},
		"smithy": func(t *testing.T, r *retry.Standard, f *fuse) {
			stack := middleware.NewStack("Get", smithyhttp.NewStackRequest)
			if err := r.Attach(stack); err != nil {
				t.Fatal(err)
			}
			send := middleware.HandlerFunc(func(context.Context, any) (any, middleware.Metadata, error) {
				f.use("send")
				return nil, middleware.Metadata{}, busy.asError()
			})
			_, _, _ = middleware.DecorateHandler(send, stack).Handle(ctx, nil)
		},
		"gRPC": func(t *testing.T, r *retry.Standard, f *fuse) {
			_, _ = f.conn(t, r).Check(ctx, new(health.HealthCheckRequest))
		},
		"gRPC stream": func(t *testing.T, r *retry.Standard, f *fuse) {
			_, _ = f.conn(t, r).Watch(ctx, new(health.HealthCheckRequest))
		},
	} {
		for attempt := 1; attempt <= 2; attempt++ {
			t.Run(fmt.Sprint(name, ", attempt ", attempt), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					f := &fuse{callback: "send", nth: attempt}
					r := f.retryer(false)
					f.wantSlotsBack(t, r, func() { call(t, r, f) })
				})
			})
		}
	}
}
