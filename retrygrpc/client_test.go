package retrygrpc_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

func TestWhatIsRetried(t *testing.T) {
	exhausted := status.Error(codes.ResourceExhausted, "slow down")
	type row struct {
		name              string
		err               error
		pushback          []string
		class             retry.Class
		idempotent, other retry.Reason // AttemptsSpent means retried, and 0 a plain error
	}
	const retried, unsafe, refused = retry.AttemptsSpent, retry.NotReplayable, retry.ServerRefused
	rows := []row{
		{"unavailable", errUnavailable, nil, retry.Transient, retried, unsafe},
		{"a forwarded dial error", status.Error(codes.Unavailable, `connection error: desc = "transport: Error while dialing: dial tcp: connect: connection refused"`),
			nil, retry.Transient, retried, unsafe},
		{"unavailable with pushback", errUnavailable, []string{"1"}, retry.Transient, retried, unsafe},
		{"exhausted with pushback", exhausted, []string{"0"}, retry.Throttle, retried, retried},
		{"exhausted with RetryInfo", withRetryInfo(codes.ResourceExhausted, time.Millisecond), nil, retry.Throttle, retried, unsafe},
		{"exhausted with both", withRetryInfo(codes.ResourceExhausted, time.Hour), []string{"1"}, retry.Throttle, retried, retried},
		{"exhausted with RetryInfo, refused", withRetryInfo(codes.ResourceExhausted, 0), []string{"-1"}, retry.Throttle, refused, unsafe},
		{"aborted with RetryInfo", withRetryInfo(codes.Aborted, -time.Second), nil, retry.Transient, retried, unsafe},
		{"aborted with pushback", status.Error(codes.Aborted, ""), []string{"1"}, retry.Transient, retried, unsafe},
		{"aborted with both", withRetryInfo(codes.Aborted, 0), []string{"1"}, retry.Transient, retried, unsafe},
		{"internal with pushback", status.Error(codes.Internal, ""), []string{"1"}, retry.Transient, retried, unsafe},
		{"the longest pushback", exhausted, []string{"2147483647"}, retry.Throttle, retry.HintTooLong, retry.HintTooLong},
		{"the longest RetryInfo", withRetryInfo(codes.Unavailable, math.MaxInt64), nil, retry.Transient, retry.HintTooLong, unsafe},
		{"two pushbacks", errUnavailable, []string{"1", "1"}, retry.Transient, refused, unsafe},
		{"exhausted, refused", exhausted, []string{"-1"}, retry.Fatal, 0, 0},
	}
	for _, value := range []string{"-1", "", "soon", "1.5", "2147483648"} {
		rows = append(rows, row{"pushback " + value, errUnavailable, []string{value}, retry.Transient, refused, unsafe})
	}
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		if code != codes.Unavailable {
			rows = append(rows, row{code.String(), status.Error(code, "connection reset by peer"), nil, retry.Fatal, 0, 0})
		}
	}
	for _, row := range rows {
		t.Run(row.name, func(t *testing.T) {
			bothKinds(t, func(t *testing.T, call caller) {
				s := failing(row.err, row.pushback...)
				var class retry.Class
				c := dial(t, listen(t, s), quick(func(o *retry.StandardOptions) {
					o.Observe = func(_ context.Context, e retry.Event) { class = e.Class }
				})...)
				check := func(want retry.Reason, opts ...grpc.CallOption) {
					t.Helper()
					before, wantSent := s.requests(), 1
					if want == retried {
						wantSent = 3
					}
					err := call(c, t.Context(), opts...)
					wantEqual(t, "requests", s.requests()-before, wantSent)
					wantEqual(t, "the reason", stopOf(err).Reason, want)
					wantEqual(t, "the class", class, row.class)
					if !proto.Equal(status.Convert(err).Proto(), status.Convert(row.err).Proto()) || !errors.Is(err, row.err) {
						t.Errorf("status %v, want %v", status.Convert(err), row.err)
					}
				}
				check(row.idempotent, retrygrpc.Repeatable())
				check(row.other)
			})
		})
	}
}

func TestNoConnectionIsRetriedForAnyMethod(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		wantStop(t, call(unreachable(t, quick()...), t.Context()), codes.Unavailable, retry.AttemptsSpent, 3)

		synctest.Test(t, func(t *testing.T) {
			silent := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				<-ctx.Done()
				return nil, ctx.Err()
			})
			c := dial(t, "silent", append(quick(attemptTimeout(time.Second)), silent)...)
			wantStop(t, call(c, t.Context()), codes.DeadlineExceeded, retry.AttemptsSpent, 3)
		})
	})
}

const retryPolicy = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 4, "initialBackoff": "0.02s",
	"maxBackoff": "0.02s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`

func interceptors(r *retry.Standard) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(retrygrpc.UnaryClientInterceptor(r)),
		grpc.WithChainStreamInterceptor(retrygrpc.StreamClientInterceptor(r)),
	}
}

// In each case the server dies while it handles the call. The last error may well be a failed dial.
func TestCallThatReachedTheServerIsNotTakenForUnsent(t *testing.T) {
	for name, beneath := range map[string][]grpc.DialOption{
		"alone":                  nil,
		"grpc-go's retry policy": {grpc.WithDefaultServiceConfig(retryPolicy)},
		"an interceptor that drops the options": {
			grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, _ ...grpc.CallOption) error {
				return invoker(ctx, method, req, reply, cc)
			}),
			grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
				return streamer(ctx, desc, cc, method)
			}),
		},
	} {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, func(t *testing.T, call caller) {
				arrived, l := make(chan struct{}), must(net.Listen("tcp", "127.0.0.1:0"))
				server := serveOn(t, l, &service{handle: func(ctx context.Context, n int, send func(string)) error {
					close(arrived)
					return hang(ctx, n, send)
				}})
				go func() {
					<-arrived
					server.Stop()
				}()
				c := dial(t, l.Addr().String(), append(interceptors(retry.NewStandard()), beneath...)...)
				wantStop(t, call(c, t.Context()), codes.Unavailable, retry.NotReplayable, 1)
			})
		})
	}
}

func TestBesideTheRetryPolicy(t *testing.T) {
	for want, opts := range map[int][]grpc.DialOption{3: quick(), 12: interceptors(retry.NewStandard(func(o *retry.StandardOptions) { o.MaxHold = 0 }))} {
		s := failing(errUnavailable)
		err := dial(t, listen(t, s), append(opts, grpc.WithDefaultServiceConfig(retryPolicy))...).unary(t.Context(), retrygrpc.Repeatable())
		wantStop(t, err, codes.Unavailable, retry.AttemptsSpent, 3)
		if s.requests() != want {
			t.Errorf("%d requests, want %d", s.requests(), want)
		}
	}
}

func TestServersWaitIsKept(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		for _, s := range []*service{failing(errUnavailable, "10000"), failing(withRetryInfo(codes.ResourceExhausted, 10*time.Second))} {
			synctest.Test(t, func(t *testing.T) {
				c, began := inMemory(t, s, quick()...), time.Now()
				var trailer metadata.MD
				err := call(c, t.Context(), retrygrpc.Repeatable(), grpc.Trailer(&trailer))
				if took := time.Since(began); took < 20*time.Second || took > 24*time.Second {
					t.Errorf("two waits of 10 s took %v", took)
				}
				var hinted interface{ RetryAfter() time.Duration }
				if !errors.As(err, &hinted) {
					t.Fatalf("%v has no wait", err)
				}
				wantEqual(t, "the error's wait", hinted.RetryAfter(), 10*time.Second)
				wantEqual(t, "waits in the trailers", len(trailer[pushbackKey]), 0)

				// The deadline has not passed, so the status is still the server's.
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				wantStop(t, call(c, ctx, retrygrpc.Repeatable()), status.Code(err), retry.Deadline, 1)
			})
		}
	})
}

func TestAttemptTimeout(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		synctest.Test(t, func(t *testing.T) {
			c, began := inMemory(t, &service{handle: hang}, quick(attemptTimeout(time.Second))...), time.Now()
			err := call(c, t.Context(), retrygrpc.Repeatable())
			wantStop(t, err, codes.DeadlineExceeded, retry.AttemptsSpent, 3)
			if took := time.Since(began).Round(time.Millisecond); took != 3*time.Second || !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("took %v: %v", took, err)
			}
			wantStop(t, call(c, t.Context()), codes.DeadlineExceeded, retry.NotReplayable, 1)
		})
	})
}

// On a real clock, the server's copy of the deadline races with the client's.
func TestAttemptTimeoutOnLoopback(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		c := dial(t, listen(t, &service{handle: hang}), quick(attemptTimeout(2*time.Millisecond), func(o *retry.StandardOptions) { o.RetryCost = 0 })...)
		for range 20 {
			wantStop(t, call(c, t.Context(), retrygrpc.Repeatable()), codes.DeadlineExceeded, retry.AttemptsSpent, 3)
		}
	})
}

func TestEachUnaryAttemptHasItsOwnDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &service{handle: func(ctx context.Context, _ int, _ func(string)) error {
			if deadline, _ := ctx.Deadline(); time.Until(deadline) != time.Second {
				t.Errorf("the server has %v", time.Until(deadline))
			}
			time.Sleep(time.Second / 2)
			return errUnavailable
		}}
		err := inMemory(t, s, quick(attemptTimeout(time.Second))...).unary(t.Context(), retrygrpc.Repeatable())
		wantStop(t, err, codes.Unavailable, retry.AttemptsSpent, 3)
	})
}

func TestEndedContext(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		synctest.Test(t, func(t *testing.T) {
			check := func(s *service, after time.Duration, attempts int) {
				t.Helper()
				c := inMemory(t, s, quick()...)
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(after, cancel)
				if after == 0 {
					cancel()
				}
				err := call(c, ctx, retrygrpc.Repeatable())
				wantStop(t, err, codes.Canceled, retry.Canceled, attempts)
				if !errors.Is(err, context.Canceled) {
					t.Errorf("%v is not context.Canceled", err)
				}
			}
			check(&service{handle: hang}, 0, 0)
			check(&service{handle: hang}, time.Second, 1)
			check(failing(errUnavailable, "5000"), time.Second, 1) // during the wait

			for after, attempts := range map[time.Duration]int{0: 0, time.Second: 1} {
				ctx, cancel := context.WithTimeout(t.Context(), after)
				err := call(inMemory(t, &service{handle: hang}, quick()...), ctx, retrygrpc.Repeatable())
				cancel()
				wantStop(t, err, codes.DeadlineExceeded, retry.Deadline, attempts)
			}
		})
	})
}

// outputs is what a caller can ask for through call options.
type outputs struct {
	header, trailer metadata.MD
	peer            peer.Peer
	finished        chan error
}

func (o *outputs) options() []grpc.CallOption {
	o.finished = make(chan error, 10)
	return []grpc.CallOption{
		retrygrpc.Repeatable(), grpc.Header(&o.header), grpc.Trailer(&o.trailer), grpc.Peer(&o.peer),
		grpc.OnFinish(func(err error) { o.finished <- err }),
	}
}

func (o *outputs) wantFinished(t *testing.T, code codes.Code) {
	t.Helper()
	if n := len(o.finished); n != 1 {
		t.Errorf("OnFinish ran %d times", n)
	} else if err := <-o.finished; status.Code(err) != code {
		t.Errorf("OnFinish got %v, want %v", err, code)
	}
}

func TestMetadataIsTheLastAttempts(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		for _, last := range []codes.Code{codes.OK, codes.NotFound, codes.Unavailable} {
			addr := listen(t, &service{handle: func(ctx context.Context, n int, _ func(string)) error {
				// The caller has forwarded a count from its own caller, which a retry replaces.
				want := []string{"7", "1", "2"}[n-1 : n]
				if in, _ := metadata.FromIncomingContext(ctx); !slices.Equal(in["grpc-previous-rpc-attempts"], want) || !slices.Equal(in["user"], []string{"ann"}) {
					t.Errorf("request %d has %v", n, in)
				}
				if n == 3 || isUnary(ctx) { // they would commit a stream
					_ = grpc.SetHeader(ctx, metadata.Pairs("header", strconv.Itoa(n)))
				}
				_ = grpc.SetTrailer(ctx, metadata.Pairs("trailer", strconv.Itoa(n)))
				code := codes.Unavailable
				if n == 3 {
					code = last
				}
				if code == codes.OK {
					return nil
				}
				return must(status.New(code, "no").WithDetails(&errdetails.ErrorInfo{Reason: strconv.Itoa(n)})).Err()
			}})
			var out outputs
			ctx := metadata.AppendToOutgoingContext(t.Context(), "user", "ann", "grpc-previous-rpc-attempts", "7")
			err := call(dial(t, addr, quick()...), ctx, out.options()...)
			if got := fmt.Sprint(status.Code(err), out.header["header"], out.trailer["trailer"], out.peer.Addr); got != fmt.Sprint(last, " [3] [3] ", addr) {
				t.Errorf("got %s", got)
			}
			if err != nil {
				var reasons []string
				for _, detail := range status.Convert(err).Details() {
					reasons = append(reasons, detail.(*errdetails.ErrorInfo).GetReason())
				}
				wantEqual(t, "the details", fmt.Sprint(reasons), "[3]")
			}
			out.wantFinished(t, last)
		}
	})
}

func TestLastAttemptWithoutConnectionLeavesNoMetadata(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		server := serveOn(t, l, &service{handle: func(ctx context.Context, _ int, _ func(string)) error {
			if isUnary(ctx) {
				_ = grpc.SetHeader(ctx, metadata.Pairs("header", "stale"))
			}
			_ = grpc.SetTrailer(ctx, metadata.Pairs("trailer", "stale"))
			return errUnavailable
		}})
		var c client
		c = dial(t, l.Addr().String(), quick(func(o *retry.StandardOptions) {
			o.Observe = func(ctx context.Context, _ retry.Event) {
				server.Stop()
				c.conn.WaitForStateChange(ctx, connectivity.Ready)
			}
		})...)
		var out outputs
		wantStop(t, call(c, t.Context(), out.options()...), codes.Unavailable, retry.AttemptsSpent, 3)
		wantEqual(t, "has headers", out.header != nil, false)
		wantEqual(t, "has trailers", out.trailer != nil, false)
		wantEqual(t, "the peer", out.peer.Addr, nil)
		out.wantFinished(t, codes.Unavailable)
	})
}

func TestQuotaAndPerCallOptions(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		quota := ratelimit.NewTokenRateLimit(14 * 5)
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.RateLimiter, o.BaseDelay = quota, 0 })
		c := dial(t, listen(t, failing(errUnavailable)), retrygrpc.DialOptions(r, func(o *retrygrpc.Options) {
			o.Idempotent = func(string) bool { return true }
		})...)
		five := retrygrpc.WithOptions(func(o *retry.StandardOptions) { o.MaxAttempts = 5 })
		wantStop(t, call(c, t.Context(), five), codes.Unavailable, retry.AttemptsSpent, 5)
		wantStop(t, call(c, t.Context()), codes.Unavailable, retry.QuotaExceeded, 2)

		// A healthy server's answer deposits, as a success does.
		_ = call(dial(t, listen(t, failing(status.Error(codes.NotFound, ""))), retrygrpc.DialOptions(r)...), t.Context())
		if quota.Remaining() != 1 {
			t.Errorf("balance %d, want 1", quota.Remaining())
		}
	})
}

func TestRetryersClassifyIsAsked(t *testing.T) {
	opts := quick(func(o *retry.StandardOptions) {
		o.Classify = func(err error) retry.Class {
			if status.Code(err) == codes.Aborted {
				return retry.Conflict
			}
			return retrygrpc.Classify(err)
		}
	})
	for _, row := range []struct {
		err      error
		reason   retry.Reason
		attempts int
	}{
		{status.Error(codes.Aborted, ""), retry.AttemptsSpent, 3},
		{errUnavailable, retry.NotReplayable, 1},
		{withRetryInfo(codes.ResourceExhausted, 0), retry.NotReplayable, 1},
	} {
		wantStop(t, dial(t, listen(t, failing(row.err)), opts...).unary(t.Context()), status.Code(row.err), row.reason, row.attempts)
	}
}

// Aborted is a Conflict for Do, but under the interceptors that would repeat any method.
func TestAbortedDoesNotRepeatAWrite(t *testing.T) {
	aborted := status.Error(codes.Aborted, "")
	withClassify := func(o *retry.StandardOptions) { o.Classify = retrygrpc.Classify }
	addingAWait := grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		return retry.After(invoker(ctx, method, req, reply, cc, opts...), time.Millisecond)
	})
	for name, opts := range map[string][]grpc.DialOption{
		"the default Classify": quick(),
		"retrygrpc's Classify": quick(withClassify),
		"a wait added beneath": append(quick(), addingAWait),
	} {
		for _, s := range []*service{failing(aborted), failing(aborted, "1"), failing(withRetryInfo(codes.Aborted, 0))} {
			err := inMemory(t, s, opts...).unary(t.Context())
			if status.Code(err) != codes.Aborted || s.requests() != 1 {
				t.Errorf("%s: %v after %d requests", name, err, s.requests())
			}
		}
	}
}

func TestDoRetriesAbortedAsAConflict(t *testing.T) {
	for _, classify := range []func(error) retry.Class{retry.Classify, retrygrpc.Classify} {
		s := failing(status.Error(codes.Aborted, ""))
		c := inMemory(t, s)
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			o.Classify, o.MaxBackoff = classify, time.Millisecond
			o.RateLimiter = ratelimit.NewTokenRateLimit(0) // which pays for no other class
		})
		err := retry.Run(t.Context(), r, func(ctx context.Context) error { return c.unary(ctx) })
		wantStop(t, err, codes.Aborted, retry.AttemptsSpent, 3)
	}
}

func TestClassify(t *testing.T) {
	stopped := unreachable(t, quick()...).unary(t.Context())
	for _, row := range []struct {
		err  error
		want retry.Class
	}{
		{nil, retry.Fatal},
		{fmt.Errorf("get: %w", errUnavailable), retry.Transient},
		{status.Error(codes.ResourceExhausted, ""), retry.Fatal},
		{withRetryInfo(codes.ResourceExhausted, time.Second), retry.Throttle},
		{withRetryInfo(codes.Internal, time.Second), retry.Transient},
		{withRetryInfo(codes.Aborted, time.Second), retry.Conflict},
		{status.Error(codes.Aborted, ""), retry.Conflict},
		{status.Error(codes.Internal, "connection reset"), retry.Fatal},
		{retry.Mark(errUnavailable, retry.Fatal), retry.Fatal},
		{stopped, retry.Fatal},
		{&net.OpError{Op: "dial", Err: errors.New("refused")}, retry.Transient},
	} {
		if got := retrygrpc.Classify(row.err); got != row.want {
			t.Errorf("%v is %v, want %v", row.err, got, row.want)
		}
	}
}

// The registry is global, so the service joins it only once.
func init() {
	method := func(name string, level *descriptorpb.MethodOptions_IdempotencyLevel) *descriptorpb.MethodDescriptorProto {
		m := &descriptorpb.MethodDescriptorProto{Name: &name, InputType: proto.String("M"), OutputType: proto.String("M")}
		if level != nil {
			m.Options = &descriptorpb.MethodOptions{IdempotencyLevel: level}
		}
		return m
	}
	file := must(protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name: proto.String("shop.proto"), Package: proto.String("shop.v1"),
		MessageType: []*descriptorpb.DescriptorProto{{Name: proto.String("M")}},
		Service: []*descriptorpb.ServiceDescriptorProto{{Name: proto.String("Shop"), Method: []*descriptorpb.MethodDescriptorProto{
			method("Get", descriptorpb.MethodOptions_NO_SIDE_EFFECTS.Enum()),
			method("Put", descriptorpb.MethodOptions_IDEMPOTENT.Enum()),
			method("Buy", nil),
		}}},
	}, nil))
	if err := protoregistry.GlobalFiles.RegisterFile(file); err != nil {
		panic(err)
	}
}

func TestIdempotencyLevel(t *testing.T) {
	anyMethod := grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return errUnavailable })
	c := dial(t, listen(t, new(service), anyMethod), quick()...)
	for method, want := range map[string]int{
		"/shop.v1.Shop/Get": 3, "/shop.v1.Shop/Put": 3, "/shop.v1.Shop/Buy": 1, "/shop.v1.Shop/Other": 1, "/shop.v1/M": 1, "/other/Get": 1,
	} {
		err := c.conn.Invoke(t.Context(), method, new(pb.Empty), new(pb.Empty))
		if got := stopOf(err).Attempts; got != want {
			t.Errorf("%s: %d attempts, want %d: %v", method, got, want, err)
		}
	}
}

func TestRetryStartsWithAnEmptyReply(t *testing.T) {
	merging := func(_ context.Context, _ string, _, reply any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
		reply.(*pb.Payload).Body = append(reply.(*pb.Payload).Body, 'x')
		return errUnavailable
	}
	reply := new(pb.Payload)
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.BaseDelay = 0 })
	err := retrygrpc.UnaryClientInterceptor(r)(t.Context(), "/shop.v1.Shop/Get", nil, reply, nil, merging)
	if stopOf(err).Attempts != 3 || string(reply.GetBody()) != "x" {
		t.Errorf("reply %q: %v", reply.GetBody(), err)
	}
}

func TestErrorsOfInnerInterceptors(t *testing.T) {
	own := errors.New("no token")
	for _, row := range []struct {
		err      error
		code     codes.Code
		reason   retry.Reason
		attempts int
	}{
		{own, codes.Unknown, 0, 0},
		{retry.Mark(own, retry.Transient), codes.Unknown, retry.AttemptsSpent, 3},
		{retry.Mark(errUnavailable, retry.Fatal), codes.Unavailable, 0, 0},
		{retry.After(errUnavailable, time.Hour), codes.Unavailable, retry.HintTooLong, 1},
	} {
		inner := func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
			return row.err
		}
		err := unreachable(t, append(quick(), grpc.WithChainUnaryInterceptor(inner))...).unary(t.Context(), retrygrpc.Repeatable())
		wantStop(t, err, row.code, row.reason, row.attempts)
		if !errors.Is(err, row.err) {
			t.Errorf("%v does not wrap %v", err, row.err)
		}
	}
}
