package peers

import (
	"context"
	"fmt"
	"io"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// A stubStream has left messages to give.
type stubStream struct {
	grpc.ClientStream
	left int
}

func (*stubStream) SendMsg(any) error            { return nil }
func (*stubStream) CloseSend() error             { return nil }
func (*stubStream) Header() (metadata.MD, error) { return metadata.MD{}, nil }
func (*stubStream) Trailer() metadata.MD         { return nil }
func (*stubStream) Context() context.Context     { return ctx }

func (s *stubStream) RecvMsg(any) error {
	if s.left == 0 {
		return io.EOF
	}
	s.left--
	return nil
}

// BenchmarkScaleGRPC times each of retrygrpc's interceptors over stubs. It has no peer.
func BenchmarkScaleGRPC(b *testing.B) {
	const method = "/shop.v1.Shop/Get"
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.BaseDelay = 0 })
	unary := func(answer error) op {
		intercept, opts := retrygrpc.UnaryClientInterceptor(r), []grpc.CallOption{retrygrpc.Repeatable()}
		invoker := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return answer }
		return func(int) bool {
			return status.Code(intercept(ctx, method, nil, nil, nil, invoker, opts...)) == status.Code(answer)
		}
	}
	streamOf := func(messages int) op {
		intercept, desc := retrygrpc.StreamClientInterceptor(r), &grpc.StreamDesc{ServerStreams: true}
		streamer := func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
			return &stubStream{left: messages}, ctx.Err()
		}
		return func(int) bool {
			stream := must(intercept(ctx, desc, nil, method, streamer))
			_, _ = stream.SendMsg(nil), stream.CloseSend()
			received := 0
			for stream.RecvMsg(nil) == nil {
				received++
			}
			return received == messages
		}
	}
	server := retrygrpc.UnaryServerInterceptor()

	for _, work := range []struct {
		name string
		do   op
	}{
		{"unary", unary(nil)},
		{"unary-not-found", unary(status.Error(codes.NotFound, "no such item"))},
		{"unary-outage", unary(status.Error(codes.Unavailable, "busy"))},
		{"stream-10", streamOf(10)},
		{"stream-100", streamOf(100)},
		{"server", func(int) bool {
			_, err := server(ctx, nil, nil, func(ctx context.Context, req any) (any, error) { return req, ctx.Err() })
			return err == nil
		}},
	} {
		for _, goroutines := range []int{1, 8, 1000} {
			b.Run(fmt.Sprintf("%s/goroutines=%d", work.name, goroutines), func(b *testing.B) { run(b, goroutines, repeat(work.do)) })
		}
	}
}
