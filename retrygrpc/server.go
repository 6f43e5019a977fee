package retrygrpc

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/retryquota/retryquota/retry"
)

// UnaryServerInterceptor tells callers not to retry a request that failed after a call
// beneath it gave up, so that only the tier next to a fault retries. Such a call is one
// under the handler's context, through any adapter; see [retry.Watch].
//
// It adds the trailer "grpc-retry-pushback-ms: -1" to an error that a client might retry:
// Unavailable, ResourceExhausted, DeadlineExceeded, Aborted, Internal, Unknown, or any code with
// a RetryInfo that the handler has passed on from a call beneath. It adds nothing if the handler
// has set that trailer, or has returned a RetryInfo of its own. Interceptors that are chained
// after this one count as the handler.
//
// If the handler returns the error of a call that was pushed back with a wait, the status gets
// that wait as a RetryInfo. The caller can then slow down, without being told that nothing was done.
func UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		ctx, w := watch(ctx)
		reply, err := handler(ctx, req)
		err = withWaitAsRetryInfo(err)
		if w.refusesRetry(ctx, err) {
			_ = grpc.SetTrailer(ctx, refusal()) // it fails only if the caller has gone
		}
		return reply, err
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams.
func StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		ctx, w := watch(ss.Context())
		err := withWaitAsRetryInfo(handler(srv, &watchedStream{ss, ctx}))
		if w.refusesRetry(ctx, err) {
			ss.SetTrailer(refusal())
		}
		return err
	}
}

func refusal() metadata.MD { return metadata.Pairs(pushbackKey, "-1") }

// withWaitAsRetryInfo adds to err's status the wait that is in err only, since it came in a trailer.
func withWaitAsRetryInfo(err error) error {
	if err == nil {
		return nil
	}
	var p *pushbackError
	if !errors.As(err, &p) || p.refused {
		return err
	}
	st := status.Convert(err)
	if _, has := retryInfoWait(st); has || st.Code() != status.Code(p) { // the handler chose another code
		return err
	}
	st, failed := st.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(p.wait)})
	if failed != nil {
		return err
	}
	return &restatedError{statusError{err}, st}
}

type watchedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *watchedStream) Context() context.Context { return s.ctx }

// A watcher learns how the calls beneath a handler end.
type watcher struct {
	gaveUp   func() bool
	received atomic.Pointer[time.Duration] // the wait in the latest RetryInfo that a call returned
}

type watcherKey struct{}

func watch(ctx context.Context) (context.Context, *watcher) {
	ctx, gaveUp := retry.Watch(ctx)
	w := &watcher{gaveUp: gaveUp}
	return context.WithValue(ctx, watcherKey{}, w), w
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
func (w *watcher) refusesRetry(ctx context.Context, err error) bool {
	if err == nil || !w.gaveUp() || hasOwnPushback(ctx) {
		return false
	}
	if wait, ok := retryInfoWait(statusIn(err)); ok {
		return w.passedOn(err, wait)
	}
	switch status.Code(err) {
	case codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Aborted, codes.Internal, codes.Unknown:
		return true // retry policies list these
	default:
		return false
	}
}

// hasOwnPushback asks grpc-go's stream for its trailers. A wrapper that recorded them instead
// would break grpc.SetSendCompressor, which needs that very stream in the context.
func hasOwnPushback(ctx context.Context) bool {
	stream, ok := grpc.ServerTransportStreamFromContext(ctx).(interface{ Trailer() metadata.MD })
	return ok && len(stream.Trailer()[pushbackKey]) > 0
}

// passedOn reports whether the wait in err's RetryInfo is not the handler's own: err is that of
// a call beneath it, or a copy of that error's status.
func (w *watcher) passedOn(err error, wait time.Duration) bool {
	received := w.received.Load()
	return errors.As(err, new(*retry.Error)) || errors.As(err, new(*pushbackError)) || received != nil && *received == wait
}
