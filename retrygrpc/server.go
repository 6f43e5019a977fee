package retrygrpc

import (
	"cmp"
	"context"
	"errors"
	"strings"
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
// If the handler passes on the error of a call that was told to wait, the status gets that wait as
// a RetryInfo. The caller can then slow down, without being told that nothing was done. A new
// status counts as passed on if it has the same code, and quotes the message.
func UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		ctx, w := watch(ctx)
		reply, err := handler(ctx, req)
		return reply, w.answer(ctx, err)
	}
}

// StreamServerInterceptor is [UnaryServerInterceptor] for streams.
func StreamServerInterceptor() grpc.StreamServerInterceptor {
	return func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		ctx, w := watch(ss.Context())
		return w.answer(ctx, handler(srv, &watchedStream{ss, ctx}))
	}
}

type watchedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *watchedStream) Context() context.Context { return s.ctx }

// A watcher learns how the calls beneath a handler end.
type watcher struct {
	gaveUp   func() bool
	received atomic.Pointer[delay] // the latest wait that a call beneath ended with
}

type watcherKey struct{}

func watch(ctx context.Context) (context.Context, *watcher) {
	ctx, gaveUp := retry.Watch(ctx)
	w := &watcher{gaveUp: gaveUp}
	return context.WithValue(ctx, watcherKey{}, w), w
}

// A delay is a wait that a server has asked for, and the status that came with it.
type delay struct {
	wait   time.Duration
	status *status.Status
}

// delayIn returns the wait in err's RetryInfo, or else its pushback, or nil.
func delayIn(err error) *delay {
	st := statusIn(err)
	if wait, ok := retryInfoWait(st); ok {
		return &delay{wait, st}
	}
	if p := new(pushbackError); errors.As(err, &p) && !p.refused {
		return &delay{p.wait, p.GRPCStatus()}
	}
	return nil
}

// noteWait tells the watcher above ctx, if there is one, of a wait in a call's error.
func noteWait(ctx context.Context, err error) {
	if w, ok := ctx.Value(watcherKey{}).(*watcher); ok {
		if d := delayIn(err); d != nil {
			w.received.Store(d)
		}
	}
}

// answer returns the error for the caller of a handler that has returned err. If a call beneath
// gave up, it also sets the trailer that tells the caller not to retry.
func (w *watcher) answer(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	err = w.withWait(err)
	if !w.gaveUp() || hasOwnPushback(ctx) {
		return err
	}
	if w.invitesRetry(err) {
		_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackKey, "-1")) // it fails only if the caller has gone
	}
	return err
}

// withWait adds a RetryInfo to the handler's error, if that passes on the failure of a call that was
// told to wait. A pushback is a trailer, so the status alone does not carry it.
func (w *watcher) withWait(err error) error {
	st, d := status.Convert(err), cmp.Or(delayIn(err), w.received.Load())
	if _, hasWait := retryInfoWait(st); hasWait || d == nil {
		return err
	}
	sameFailure := st.Code() == d.status.Code() && strings.Contains(st.Message(), d.status.Message())
	if !sameFailure {
		return err
	}
	st, failed := st.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(d.wait)})
	if failed != nil {
		return err
	}
	return &restatedError{statusError{err}, st}
}

// invitesRetry reports whether a client might retry err, other than because the handler has asked it to.
func (w *watcher) invitesRetry(err error) bool {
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
	if errors.As(err, new(*retry.Error)) || errors.As(err, new(*pushbackError)) {
		return true
	}
	received := w.received.Load()
	return received != nil && received.wait == wait
}
