package retrygrpc

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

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
		w := watch(ctx)
		reply, err := handler(w, req)
		if w.refusesRetry(err) {
			_ = grpc.SetTrailer(ctx, refusal()) // it fails only if the caller has gone
		}
		return reply, err
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams.
func StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		w := watch(ss.Context())
		err := handler(srv, &watchedStream{ss, w})
		if w.refusesRetry(err) {
			ss.SetTrailer(refusal())
		}
		return err
	}
}

func refusal() metadata.MD { return metadata.Pairs(pushbackKey, "-1") }

type watchedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *watchedStream) Context() context.Context { return s.ctx }

// A watcher is a handler's context, which learns how the calls beneath it end.
type watcher struct {
	context.Context
	gaveUp   func() bool
	received atomic.Pointer[time.Duration] // the wait in the latest RetryInfo that a call returned
}

type watcherKey struct{}

func watch(ctx context.Context) *watcher {
	ctx, gaveUp := retry.Watch(ctx)
	return &watcher{Context: ctx, gaveUp: gaveUp}
}

func (w *watcher) Value(key any) any {
	if key == (watcherKey{}) {
		return w
	}
	return w.Context.Value(key)
}

// noteRetryInfo tells the watcher above ctx, if there is one, of a RetryInfo in a call's error.
func noteRetryInfo(ctx context.Context, err error) {
	if w, ok := ctx.Value(watcherKey{}).(*watcher); ok {
		if wait, ok := retryInfoWait(statusIn(err)); ok {
			w.received.Store(&wait)
		}
	}
}

// refusesRetry reports whether the caller is to be told not to retry, when the handler has returned err.
func (w *watcher) refusesRetry(err error) bool {
	return err != nil && w.gaveUp() && !w.hasOwnPushback() && !w.hasOwnRetryInfo(err)
}

// hasOwnPushback asks grpc-go's stream for its trailers. A wrapper that recorded them instead
// would break grpc.SetSendCompressor, which needs that very stream in the context.
func (w *watcher) hasOwnPushback() bool {
	stream, ok := grpc.ServerTransportStreamFromContext(w).(interface{ Trailer() metadata.MD })
	return ok && len(stream.Trailer()[pushbackKey]) > 0
}

// hasOwnRetryInfo does not count a RetryInfo that the handler has only passed on, in the error
// of a call beneath it or in a copy of that error's status.
func (w *watcher) hasOwnRetryInfo(err error) bool {
	wait, ok := retryInfoWait(statusIn(err))
	received := w.received.Load()
	var stop *retry.Error
	return ok && !errors.As(err, &stop) && (received == nil || *received != wait)
}
