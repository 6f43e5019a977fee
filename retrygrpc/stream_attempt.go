package retrygrpc

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
)

// An attempt is one of grpc-go's streams beneath a stream of ours.
type attempt struct {
	stream grpc.ClientStream // nil if it failed to open
	ctx    context.Context
	cancel context.CancelFunc

	// These belong to whoever holds the stream's lock.
	report   report
	over     bool            // grpc-go has ended the attempt, and writes to report no more
	timer    context.Context // the latest that was started; it ends when AttemptTimeout passes
	disarm   func() bool     // stops the timer, if there is one, and says whether that was in time
	timedOut error           // set if it was not

	recvMu  sync.Mutex
	recvErr error
}

// startTimer has AttemptTimeout end the attempt, unless stopTimer is called first. It does
// nothing while the timer runs.
func (a *attempt) startTimer(call *retry.Call) {
	if a.disarm != nil {
		return
	}
	timer, release := call.StreamContext()
	a.timer = timer
	unlink := context.AfterFunc(timer, a.cancel)
	a.disarm = func() bool {
		defer release()
		return unlink()
	}
}

// streamerContext returns the context to open the attempt with, once its timer has been started. It
// ends as a.ctx does, but has the values of the retryer's context, so that retry.Attempt works.
func (a *attempt) streamerContext() context.Context {
	return withValues{a.ctx, context.WithoutCancel(a.timer)}
}

// withValues is a context that looks for a value in another one first.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

// stopTimer returns an error if the attempt has been cut off already.
func (a *attempt) stopTimer() error {
	if a.disarm != nil && !a.disarm() {
		a.cancel() // the timer's own call may still be on its way
		a.timedOut = status.FromContextError(a.ctx.Err()).Err()
	}
	a.disarm = nil
	return a.timedOut
}

// reportAfter returns the report on an attempt whose latest step ended with err. It is empty
// unless err is grpc-go's, which may otherwise still be writing it.
func (a *attempt) reportAfter(err error) *report {
	a.over = err != nil && err != a.timedOut //nolint:errorlint // The very same value, not an equal status.
	if !a.over {
		return new(report)
	}
	return &a.report
}

// recv is RecvMsg, for both the caller's RecvMsg and its Header, which may run at once.
func (a *attempt) recv(m any) error {
	a.recvMu.Lock()
	defer a.recvMu.Unlock()
	if a.recvErr == nil {
		a.recvErr = a.stream.RecvMsg(m)
	}
	return a.recvErr
}

// awaitHeader returns a nil error when the headers have come, and otherwise how the attempt ended.
//
// Only RecvMsg tells why there are no headers. grpc-go has no message then, but a stream that
// an interceptor has made up may have one, which is received into m.
func (a *attempt) awaitHeader(m any) (received bool, err error) {
	if header, err := a.stream.Header(); header != nil || err != nil {
		return false, err
	}
	err = a.recv(m)
	return err == nil, err
}
