package retrygrpc_test

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// acknowledging is a handler that sends its headers at once, and leaves the rest to handle.
func acknowledging(handle func(context.Context, int, func(string)) error) func(context.Context, int, func(string)) error {
	return func(ctx context.Context, n int, send func(string)) error {
		_ = grpc.SendHeader(ctx, nil)
		return handle(ctx, n, send)
	}
}

func TestHeadersCommitACall(t *testing.T) {
	throttle := status.Error(codes.ResourceExhausted, "slow down")
	repeatable := []grpc.CallOption{retrygrpc.Repeatable()}
	for _, row := range []struct {
		reason   string
		call     caller
		opts     []grpc.CallOption
		err      error
		requests int
	}{
		{"the handler may have done its work", client.unary, nil, throttle, 1},
		{"the caller of an idempotent unary call has seen nothing", client.unary, repeatable, throttle, 3},
		{"nor has it after a fault", client.unary, repeatable, errUnavailable, 3},
		{"the stream's handler may have done its work", client.serverStream, nil, throttle, 1},
		{"a subscriber must know that it has missed events", client.serverStream, repeatable, errUnavailable, 1},
	} {
		// The handler cannot pass its trailers off as the whole answer.
		s := &service{handle: acknowledging(func(ctx context.Context, _ int, _ func(string)) error {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "0", "content-type", "application/grpc"))
			return row.err
		})}
		err := row.call(dial(t, listen(t, s), quick()...), t.Context(), row.opts...)
		if s.requests() != row.requests || status.Code(err) != status.Code(row.err) {
			t.Errorf("%s: %d requests, want %d: %v", row.reason, s.requests(), row.requests, err)
		}
	}
}

func TestSubscriberIsToldOfALostConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &service{handle: acknowledging(hang)}
		c, restart := restartable(t, s, retrygrpc.DialOptions(retry.NewStandard())...)
		time.AfterFunc(time.Hour, func() { restart(0) })
		if err := c.serverStream(t.Context(), retrygrpc.Repeatable()); status.Code(err) != codes.Unavailable || s.requests() != 1 {
			t.Errorf("%d requests: %v", s.requests(), err)
		}
	})
}

func TestAttemptTimeoutEndsAtTheHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &service{handle: acknowledging(func(_ context.Context, _ int, send func(string)) error {
			time.Sleep(time.Hour)
			send("a")
			return nil
		})}
		stream := must(inMemory(t, s, quick(attemptTimeout(time.Second))...).StreamingOutputCall(t.Context(), new(request)))
		if text, err := drain(stream); text != "a" || err != nil {
			t.Errorf("got %q, %v", text, err)
		}
	})
}

// restartable is inMemory for a server that restart stops, and starts again after downtime.
func restartable(t *testing.T, s *service, opts ...grpc.DialOption) (c client, restart func(downtime time.Duration)) {
	var listener atomic.Pointer[bufconn.Listener]
	var server atomic.Pointer[grpc.Server]
	start := func() {
		listener.Store(bufconn.Listen(1 << 16))
		server.Store(serveOn(t, listener.Load(), s))
	}
	start()
	c = dial(t, "memory", append(opts, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return listener.Load().DialContext(ctx)
	}))...)
	var restarts sync.WaitGroup
	t.Cleanup(restarts.Wait) // or a server that starts as the test ends would never be stopped
	return c, func(downtime time.Duration) {
		synctest.Wait() // for Serve, whose listener Stop closes
		restarts.Add(1)
		server.Load().Stop()
		time.AfterFunc(downtime, func() {
			defer restarts.Done()
			start()
		})
	}
}

// Each subscription would keep its retry's tokens, if only a message settled it.
func TestQuietSubscriptionsRideOutARestart(t *testing.T) {
	const subscriptions, downtime = 100, 700 * time.Millisecond
	for _, gap := range []time.Duration{0, downtime / subscriptions} {
		synctest.Test(t, func(t *testing.T) {
			s := &service{handle: acknowledging(hang)}
			c, restart := restartable(t, s, retrygrpc.DialOptions(retry.NewStandard())...)
			restart(downtime)
			ctx, cancel := context.WithCancel(t.Context())
			var wg sync.WaitGroup
			for range subscriptions {
				wg.Go(func() { _ = c.serverStream(ctx) })
				time.Sleep(gap)
			}
			time.Sleep(time.Minute)
			cancel()
			wg.Wait()
			t.Logf("opened %v apart: %d lost", gap, subscriptions-s.requests())
			if s.requests() < subscriptions-5 {
				t.Error("too many")
			}
		})
	}
}

// A madeUpStream has messages and no headers, as one from a cache or a mock may.
type madeUpStream struct {
	grpc.ClientStream
	messages []string
}

func (*madeUpStream) SendMsg(any) error            { return nil }
func (*madeUpStream) CloseSend() error             { return nil }
func (*madeUpStream) Header() (metadata.MD, error) { return nil, nil }

func (s *madeUpStream) RecvMsg(m any) error {
	if len(s.messages) == 0 {
		return io.EOF
	}
	m.(*response).Payload, s.messages = body(s.messages[0]), s.messages[1:]
	return nil
}

func TestStreamWithoutHeadersLosesNoMessage(t *testing.T) {
	cache := grpc.WithChainStreamInterceptor(func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, grpc.Streamer, ...grpc.CallOption) (grpc.ClientStream, error) {
		return &madeUpStream{messages: []string{"a", "b"}}, nil
	})
	stream := must(inMemory(t, new(service), append(quick(), cache)...).StreamingOutputCall(t.Context(), new(request)))
	if text, err := drain(stream); text != "ab" || err != nil {
		t.Errorf("got %q, %v", text, err)
	}
}

func (c client) twoWay(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := c.FullDuplexCall(ctx, opts...)
	if err == nil {
		_, err = drain(stream)
	}
	return err
}

func (c client) upload(ctx context.Context, opts ...grpc.CallOption) error {
	stream, err := c.StreamingInputCall(ctx, opts...)
	if err == nil {
		_, err = stream.CloseAndRecv()
	}
	return err
}

// sendingKinds runs test under synctest for the two kinds of call that the client streams.
func sendingKinds(t *testing.T, test func(*testing.T, caller)) {
	for name, call := range map[string]caller{"two-way": client.twoWay, "upload": client.upload} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, call) }) })
	}
}

// A proxy keeps its connections, so streams still open while the server behind it is away.
func TestRefusedStreamsDoNotHideARestart(t *testing.T) {
	sendingKinds(t, func(t *testing.T, call caller) {
		back := time.Now().Add(1500 * time.Millisecond)
		c := inMemory(t, handling(func(context.Context) error {
			if time.Now().Before(back) {
				return errUnavailable
			}
			return nil
		}), retrygrpc.DialOptions(retry.NewStandard())...)
		var lost atomic.Int64
		var wg sync.WaitGroup
		for range 100 {
			wg.Go(func() { _ = call(c, t.Context()) })
			wg.Go(func() {
				if c.unary(t.Context(), retrygrpc.Repeatable()) != nil {
					lost.Add(1)
				}
			})
			time.Sleep(20 * time.Millisecond)
		}
		wg.Wait()
		if lost.Load() > 5 {
			t.Errorf("%d unary calls are lost", lost.Load())
		}
	})
}

func TestOnlyAnAnsweredStreamEarnsAToken(t *testing.T) {
	sendingKinds(t, func(t *testing.T, call caller) {
		r := retry.NewStandard(attemptTimeout(time.Second))
		s := afterFailures(1, func(_ context.Context, _ int, send func(string)) error {
			time.Sleep(time.Hour) // AttemptTimeout limits only the opening
			send("a")
			return nil
		})
		c, full := inMemory(t, s, retrygrpc.DialOptions(r)...), r.Status().Balance
		wantStop(t, call(c, t.Context(), retrygrpc.Repeatable()), codes.Unavailable, retry.NotReplayable, 1)
		if got := r.Status().Balance; got != full {
			t.Errorf("a refused stream leaves %d tokens, want %d", got, full)
		}
		if err := call(c, t.Context()); err != nil || r.Status().Balance != full+1 {
			t.Errorf("an answered stream leaves %d tokens, want %d: %v", r.Status().Balance, full+1, err)
		}
	})
}

// The server may send no headers for hours, so a retry's tokens come back once its stream is open.
func TestQuietSendingStreamsRideOutARestart(t *testing.T) {
	sendingKinds(t, func(t *testing.T, call caller) {
		const streams = 100
		s := &service{handle: hang}
		c, restart := restartable(t, s, retrygrpc.DialOptions(retry.NewStandard())...)
		restart(700 * time.Millisecond)
		for range streams {
			go func() { _ = call(c, t.Context()) }()
			time.Sleep(7 * time.Millisecond)
		}
		time.Sleep(time.Minute)
		if s.requests() < streams-5 {
			t.Errorf("%d are lost", streams-s.requests())
		}
	})
}
