package retrygrpc_test

import (
	"context"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// afterFailures is a service that fails n requests, and leaves the rest to handle.
func afterFailures(n int, handle func(context.Context, int, func(string)) error) *service {
	return &service{handle: func(ctx context.Context, number int, send func(string)) error {
		if number <= n {
			return errUnavailable
		}
		return handle(ctx, number, send)
	}}
}

// sending is a handler that sends the messages, and then returns err.
func sending(err error, messages ...string) func(context.Context, int, func(string)) error {
	return func(_ context.Context, _ int, send func(string)) error {
		for _, m := range messages {
			send(m)
		}
		return err
	}
}

func TestServerStreamIsRetriedUntilItIsAnswered(t *testing.T) {
	s := afterFailures(1, sending(errUnavailable, "a", "b"))
	req := &request{Payload: body("original")}
	stream := must(dial(t, listen(t, s), quick()...).StreamingOutputCall(t.Context(), req, retrygrpc.Repeatable()))
	req.Payload.Body = []byte("reused")
	if text, err := drain(stream); text != "ab" || status.Code(err) != codes.Unavailable {
		t.Errorf("got %q, %v", text, err)
	}
	if _, err := stream.Recv(); status.Code(err) != codes.Unavailable {
		t.Errorf("a second Recv gave %v", err)
	}
	if s.requests() != 2 || !slices.Equal(s.bodies, []string{"original", "original"}) {
		t.Errorf("the server got %q", s.bodies)
	}
}

func TestHeaderRetriesAndCommits(t *testing.T) {
	s := afterFailures(1, func(ctx context.Context, n int, _ func(string)) error {
		_ = grpc.SendHeader(ctx, metadata.Pairs("n", strconv.Itoa(n)))
		_ = grpc.SetTrailer(ctx, metadata.Pairs("n", strconv.Itoa(n), pushbackKey, "0"))
		return errUnavailable
	})
	stream := must(dial(t, listen(t, s), quick()...).StreamingOutputCall(t.Context(), new(request), retrygrpc.Repeatable()))
	if header, err := stream.Header(); err != nil || !slices.Equal(header["n"], []string{"2"}) {
		t.Errorf("header %v, %v", header, err)
	}
	if _, err := drain(stream); status.Code(err) != codes.Unavailable || s.requests() != 2 {
		t.Errorf("%d requests: %v", s.requests(), err)
	}
	if trailer := stream.Trailer(); !slices.Equal(trailer["n"], []string{"2"}) || trailer[pushbackKey] != nil {
		t.Errorf("trailer %v", trailer)
	}
}

func TestHeaderLeavesTheErrorToRecv(t *testing.T) {
	stream := must(dial(t, listen(t, failing(errUnavailable)), quick()...).StreamingOutputCall(t.Context(), new(request), retrygrpc.Repeatable()))
	if header, err := stream.Header(); header != nil || err != nil {
		t.Errorf("header %v, %v", header, err)
	}
	_, err := stream.Recv()
	wantStop(t, err, codes.Unavailable, retry.AttemptsSpent, 3)
}

// A subscriber waits for the headers while Recv is blocked, and both began before the request was sent.
func TestStreamFromThreeGoroutines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		subscribed := make(chan struct{})
		c := inMemory(t, afterFailures(2, func(ctx context.Context, _ int, send func(string)) error {
			_ = grpc.SendHeader(ctx, metadata.Pairs("ready", "yes"))
			<-subscribed
			send("a")
			return nil
		}), quick()...)
		raw := must(c.conn.NewStream(t.Context(), &grpc.StreamDesc{ServerStreams: true}, pb.TestService_StreamingOutputCall_FullMethodName, retrygrpc.Repeatable()))
		var wg sync.WaitGroup
		wg.Go(func() {
			if text, err := drain(&grpc.GenericClientStream[request, response]{ClientStream: raw}); text != "a" || err != nil {
				t.Errorf("got %q, %v", text, err)
			}
		})
		wg.Go(func() {
			defer close(subscribed)
			if header, err := raw.Header(); header["ready"] == nil {
				t.Errorf("header %v, %v", header, err)
			}
		})
		synctest.Wait()
		if err := raw.SendMsg(new(request)); err != nil {
			t.Error(err)
		}
		_ = raw.CloseSend()
		wg.Wait()
	})
}

func TestAttemptTimeoutSparesSlowCallersAndLongStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &service{handle: func(_ context.Context, _ int, send func(string)) error {
			send("a")
			time.Sleep(time.Hour)
			send("b")
			return nil
		}}
		c := inMemory(t, s, quick(attemptTimeout(time.Second))...)
		oneWay, twoWay := must(c.StreamingOutputCall(t.Context(), new(request))), must(c.FullDuplexCall(t.Context()))
		time.Sleep(time.Minute)
		for _, stream := range []pb.TestService_StreamingOutputCallClient{oneWay, twoWay} {
			if text, err := drain(stream); text != "ab" || err != nil {
				t.Errorf("got %q, %v", text, err)
			}
		}
	})
}

func TestStreamsContextOutlivesAnAttempt(t *testing.T) {
	addr := listen(t, afterFailures(1, func(ctx context.Context, n int, send func(string)) error {
		send("a")
		return hang(ctx, n, send)
	}))
	stream := must(dial(t, addr, quick()...).StreamingOutputCall(t.Context(), new(request), retrygrpc.Repeatable()))
	early := stream.Context()
	must(stream.Recv())
	for _, ctx := range []context.Context{early, stream.Context()} {
		p, ok := peer.FromContext(ctx)
		if !ok {
			t.Fatal("the context has no peer")
		}
		wantEqual(t, "the peer", p.Addr.String(), addr)
		wantEqual(t, "the context's error", ctx.Err(), nil)
	}
}

func TestOnlyTheOpeningOfOtherStreamsIsRetried(t *testing.T) {
	_, err := unreachable(t, quick()...).FullDuplexCall(t.Context())
	wantStop(t, err, codes.Unavailable, retry.AttemptsSpent, 3)
	_, err = unreachable(t, quick()...).StreamingInputCall(t.Context())
	wantStop(t, err, codes.Unavailable, retry.AttemptsSpent, 3)

	s := failing(errUnavailable)
	c := dial(t, listen(t, s), quick()...)
	_, twoWayErr := drain(must(c.FullDuplexCall(t.Context(), retrygrpc.Repeatable())))
	_, uploadErr := must(c.StreamingInputCall(t.Context(), retrygrpc.Repeatable())).CloseAndRecv()
	wantEqual(t, "a two-way stream", status.Code(twoWayErr), codes.Unavailable)
	wantEqual(t, "an upload", status.Code(uploadErr), codes.Unavailable)
	wantEqual(t, "requests", s.requests(), 2)
}

// A foreignContext hides its parent from package context, which must then run a goroutine
// for each context derived from it. A context that is never canceled so shows as a goroutine.
type foreignContext struct{ context.Context }

func (foreignContext) Value(any) any { return nil }

// goroutinesIn counts the goroutines under synctest whose stacks hold any of the texts.
func goroutinesIn(texts ...string) (n int) {
	stacks := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "synctest bubble") && slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(stack, text) }) {
			n++
		}
	}
	return n
}

func TestStreamsLeaveNothingBehind(t *testing.T) {
	type scene struct {
		client
		ctx    context.Context
		cancel func()
		opts   []grpc.CallOption
	}
	open := func(s scene) pb.TestService_StreamingOutputCallClient {
		return must(s.StreamingOutputCall(s.ctx, new(request), s.opts...))
	}
	read := func(s scene) { _, _ = drain(open(s)) }
	oneThenHang := func(ctx context.Context, n int, send func(string)) error {
		send("a")
		return hang(ctx, n, send)
	}
	for name, row := range map[string]struct {
		service *service
		use     func(scene)
		want    codes.Code
	}{
		"read to its end":       {afterFailures(1, sending(nil, "a")), read, codes.OK},
		"empty":                 {afterFailures(1, sending(nil)), read, codes.OK},
		"empty, header only":    {afterFailures(1, sending(nil)), func(s scene) { _, _ = open(s).Header() }, codes.OK},
		"failed at once":        {failing(status.Error(codes.NotFound, "")), read, codes.NotFound},
		"failed later":          {afterFailures(1, sending(errUnavailable, "a")), read, codes.Unavailable},
		"attempts spent":        {failing(errUnavailable), read, codes.Unavailable},
		"timed out":             {&service{handle: hang}, read, codes.DeadlineExceeded},
		"canceled unread":       {&service{handle: hang}, func(s scene) { open(s); s.cancel() }, codes.Canceled},
		"canceled in a backoff": {failing(errUnavailable, "5000"), func(s scene) { time.AfterFunc(time.Second, s.cancel); read(s) }, codes.Canceled},
		"canceled half read":    {afterFailures(1, oneThenHang), func(s scene) { must(open(s).Recv()); s.cancel() }, codes.Canceled},
		"closed unread":         {&service{handle: hang}, func(s scene) { open(s); time.Sleep(time.Minute); _ = s.conn.Close() }, codes.Canceled},
		"closed half read":      {afterFailures(1, oneThenHang), func(s scene) { must(open(s).Recv()); _ = s.conn.Close() }, codes.Canceled},
		"closed before": {new(service), func(s scene) {
			_ = s.conn.Close()
			_ = s.serverStream(s.ctx, s.opts...)
		}, codes.Canceled},
		"request too large": {new(service), func(s scene) {
			_, _ = s.StreamingOutputCall(s.ctx, &request{Payload: body("large")}, append(s.opts, grpc.MaxCallSendMsgSize(1))...)
		}, codes.ResourceExhausted},
		"two-way, read to its end": {afterFailures(0, sending(nil, "a")), func(s scene) { _, _ = drain(must(s.FullDuplexCall(s.ctx, s.opts...))) }, codes.OK},
		"two-way, canceled":        {&service{handle: hang}, func(s scene) { must(s.FullDuplexCall(s.ctx, s.opts...)); s.cancel() }, codes.Canceled},
		"two-way, message too large": {&service{handle: hang}, func(s scene) {
			_ = must(s.FullDuplexCall(s.ctx, append(s.opts, grpc.MaxCallSendMsgSize(1))...)).Send(&request{Payload: body("large")})
		}, codes.ResourceExhausted},
		"upload": {afterFailures(0, sending(nil, "done")), func(s scene) { must(must(s.StreamingInputCall(s.ctx, s.opts...)).CloseAndRecv()) }, codes.OK},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var endings int
				c := inMemory(t, row.service, quick(attemptTimeout(time.Second), func(o *retry.StandardOptions) {
					o.Observe = func(_ context.Context, e retry.Event) {
						if e.Outcome != retry.Retrying {
							endings++
						}
					}
				})...)
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				var out outputs
				row.use(scene{c, foreignContext{ctx}, cancel, out.options()})
				synctest.Wait()
				out.wantFinished(t, row.want)
				if n := goroutinesIn("propagateCancel", "newClientStream", "retrygrpc.(*"); n != 0 || endings != 1 {
					t.Errorf("%d goroutines are left, and the call ended %d times", n, endings)
				}
			})
		})
	}
}

// Timeouts, cancellations and answers all come at about the same moment.
func TestStreamsUnderRaces(t *testing.T) {
	addr := listen(t, &service{handle: func(_ context.Context, n int, send func(string)) error {
		time.Sleep(time.Duration(n%4) * time.Millisecond / 2)
		if n%3 == 0 {
			return errUnavailable
		}
		send("a")
		send("b")
		return nil
	}})
	c := dial(t, addr, quick(attemptTimeout(2*time.Millisecond), func(o *retry.StandardOptions) { o.RetryCost = 0 })...)
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 100 {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.IntN(6000))*time.Microsecond)
				var out outputs
				stream, err := c.StreamingOutputCall(ctx, new(request), out.options()...)
				text := ""
				if err == nil {
					if random.IntN(2) == 0 {
						wg.Go(func() { _, _ = stream.Header() })
					}
					text, err = drain(stream)
				}
				code := status.Code(err)
				whole := err == nil && text == "ab"
				cutShort := (code == codes.DeadlineExceeded || code == codes.Unavailable) && slices.Contains([]string{"", "a", "ab"}, text)
				if !whole && !cutShort {
					t.Errorf("got %q, %v", text, err)
				}
				if finished := <-out.finished; status.Code(finished) != code || finished == io.EOF { //nolint:errorlint // Callers compare it so.
					t.Errorf("OnFinish got %v, and Recv %v", finished, err)
				}
				cancel()
			}
		})
	}
	wg.Wait()
}

// A failedSend is a stream whose SendMsg fails, as grpc-go's does if it resends a request and finds no connection.
type failedSend struct{ grpc.ClientStream }

func (failedSend) SendMsg(any) error { return errUnavailable }

func TestFailedSendIsRetried(t *testing.T) {
	opened := 0
	twoFailedSends := grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := streamer(ctx, desc, cc, method, opts...)
		opened++
		if opened <= 2 {
			stream = failedSend{stream}
		}
		return stream, err
	})
	c := dial(t, listen(t, afterFailures(0, sending(nil, "a"))), append(quick(), twoFailedSends)...)
	text, err := drain(must(c.StreamingOutputCall(t.Context(), new(request), retrygrpc.Repeatable())))
	wantEqual(t, "the error", err, nil)
	wantEqual(t, "the messages", text, "a")
	wantEqual(t, "streams opened", opened, 3)
}

func TestStreamWhoseRetryFailsToOpenStaysUsable(t *testing.T) {
	var c client
	c = dial(t, listen(t, failing(errUnavailable)), quick(func(o *retry.StandardOptions) {
		o.Observe = func(context.Context, retry.Event) { _ = c.conn.Close() }
	})...)
	stream := must(c.StreamingOutputCall(t.Context(), new(request), retrygrpc.Repeatable()))
	header, headerErr := stream.Header()
	wantEqual(t, "has headers", header != nil, false)
	wantEqual(t, "Header's error", headerErr, nil)
	wantEqual(t, "has trailers", stream.Trailer() != nil, false)
	wantEqual(t, "CloseSend's error", stream.CloseSend(), nil)
	wantEqual(t, "the context has ended", stream.Context().Err() != nil, true)
	if _, err := stream.Recv(); status.Code(err) != codes.Canceled {
		t.Errorf("got %v", err)
	}
}
