// Package attempt times out an attempt whose response body outlives it, which
// context.WithTimeout cannot do: its deadline would cut the body off too.
package attempt

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"time"
)

// A Timer ends an attempt's context if it is not stopped in time.
type Timer struct {
	timer  *time.Timer
	cancel context.CancelCauseFunc
	limit  time.Duration
	closed atomic.Bool
}

// Start returns the attempt's context and its running Timer. The caller must
// call Release, or hand that duty to a body with ReleaseWith.
func Start(ctx context.Context, limit time.Duration) (context.Context, *Timer) {
	t := &Timer{limit: limit}
	ctx, t.cancel = context.WithCancelCause(ctx)
	t.timer = time.AfterFunc(limit, func() { t.cancel(timeoutError(limit)) })
	return ctx, t
}

// Stop stops the timer. If that is too late, it returns an error that matches
// context.DeadlineExceeded.
func (t *Timer) Stop() error {
	if t.timer.Stop() {
		return nil
	}
	return timeoutError(t.limit)
}

// Release ends the attempt's context.
func (t *Timer) Release() {
	t.timer.Stop()
	t.cancel(nil)
}

// ReleaseWith returns body, changed so that closing it ends the attempt's context.
func (t *Timer) ReleaseWith(body io.ReadCloser) io.ReadCloser {
	b := &releasingBody{body, t}
	switch w := body.(type) { // after 101 Switching Protocols
	case halfCloser:
		return struct {
			io.ReadCloser
			halfCloser
		}{b, w}
	case io.Writer:
		return struct {
			io.ReadCloser
			io.Writer
		}{b, w}
	}
	return b
}

// BodyClosed reports whether the body that ReleaseWith returned has been closed.
func (t *Timer) BodyClosed() bool { return t.closed.Load() }

type halfCloser interface {
	io.Writer
	CloseWrite() error
}

type releasingBody struct {
	io.ReadCloser
	t *Timer
}

func (b *releasingBody) Close() error {
	defer b.t.cancel(nil)
	b.t.closed.Store(true)
	return b.ReadCloser.Close()
}

type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("attempt timed out after %v", time.Duration(e))
}
func (timeoutError) Unwrap() error { return context.DeadlineExceeded }
func (timeoutError) Timeout() bool { return true }
