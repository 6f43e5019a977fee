package retry

import (
	"context"
	"fmt"
	"time"
)

// A timeout is AttemptTimeout for one attempt, in one of two forms: a context's deadline,
// or a timer that cancels the context and can be stopped. Its methods work on nil, which is no timeout.
type timeout struct {
	at time.Time

	ctx    context.Context // set for a deadline
	cancel context.CancelFunc

	timer *time.Timer // set for a timer
}

func newDeadline(ctx context.Context, limit time.Duration) *timeout {
	t := &timeout{at: time.Now().Add(limit)}
	t.ctx, t.cancel = context.WithDeadline(ctx, t.at)
	return t
}

func newTimer(limit time.Duration, cancel context.CancelCauseFunc) *timeout {
	return &timeout{at: time.Now().Add(limit), timer: time.AfterFunc(limit, func() { cancel(timeoutExpired(limit)) })}
}

// cutsOffResults reports whether t is for a result that outlives its attempt, such as a stream.
// Even a success is then useless once t has passed.
func (t *timeout) cutsOffResults() bool { return t != nil && t.timer != nil }

// release frees t. A stream's context lives on.
func (t *timeout) release() {
	switch {
	case t == nil:
	case t.timer != nil:
		t.timer.Stop()
	default:
		t.cancel()
	}
}

// timeoutExpired is the error of an attempt that a timer ended.
type timeoutExpired time.Duration

func (e timeoutExpired) Error() string {
	return fmt.Sprintf("attempt timed out after %v", time.Duration(e))
}
func (timeoutExpired) Unwrap() error { return context.DeadlineExceeded }
func (timeoutExpired) Timeout() bool { return true }
