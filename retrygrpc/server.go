package retrygrpc

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retryquota/retryquota/retry"
)

// UnaryServerInterceptor tells callers not to retry a request that failed after a call
// beneath it gave up, so that only the tier next to a fault retries. Such a call is one
// under the handler's context, through any adapter; see [retry.Watch].
//
// It adds the trailer "grpc-retry-pushback-ms: -1", unless the handler has set that trailer
// or has returned a RetryInfo of its own. Interceptors that are chained after this one count
// as the handler.
func UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		ctx, gaveUp := retry.Watch(ctx)
		reply, err := handler(ctx, req)
		if err != nil && gaveUp() && !hasOwnAdvice(ctx, err) {
			_ = grpc.SetTrailer(ctx, refusal()) // it fails only if the caller has gone
		}
		return reply, err
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams.
func StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		ctx, gaveUp := retry.Watch(ss.Context())
		err := handler(srv, &watchedStream{ss, ctx})
		if err != nil && gaveUp() && !hasOwnAdvice(ctx, err) {
			ss.SetTrailer(refusal())
		}
		return err
	}
}

type watchedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *watchedStream) Context() context.Context { return s.ctx }

func refusal() metadata.MD { return metadata.Pairs(pushbackKey, "-1") }

// hasOwnAdvice reports whether the handler that returned err has said when to retry.
func hasOwnAdvice(ctx context.Context, err error) bool {
	// grpc-go's own stream shows its trailers. A wrapper that recorded them instead would
	// break grpc.SetSendCompressor, which needs that very type in the context.
	stream, ok := grpc.ServerTransportStreamFromContext(ctx).(interface{ Trailer() metadata.MD })
	if ok && len(stream.Trailer()[pushbackKey]) > 0 {
		return true
	}
	// A wait that came with the error of a call beneath is that call's, and has been used.
	var stop *retry.Error
	var pushback *pushbackError
	return adviceOf(err).hasWait && !errors.As(err, &stop) && !errors.As(err, &pushback)
}
