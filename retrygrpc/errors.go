package retrygrpc

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
)

// A statusError wraps an error and leaves its status as it is. Through a plain wrapper,
// package status would replace the server's message with the text of the whole error.
type statusError struct{ err error }

func (e statusError) Error() string              { return e.err.Error() }
func (e statusError) Unwrap() error              { return e.err }
func (e statusError) GRPCStatus() *status.Status { return status.Convert(e.err) }

// statusIn returns the first status in err's tree, or nil.
func statusIn(err error) *status.Status {
	var e interface{ GRPCStatus() *status.Status }
	if errors.As(err, &e) {
		return e.GRPCStatus()
	}
	return nil
}

// An attemptError is an attempt's status in the terms that package retry reads. Since it
// says whether it is retryable, the retryer never goes by the server's text.
type attemptError struct {
	statusError
	retryable  bool
	wait       time.Duration
	contextErr error // the attempt's context's error, if the attempt failed because its context ended
}

func (e *attemptError) RetryableError() bool      { return e.retryable }
func (e *attemptError) RetryAfter() time.Duration { return e.wait }
func (e *attemptError) Is(target error) bool      { return target == e.contextErr }
func (e *attemptError) Timeout() bool             { return errors.Is(e.contextErr, context.DeadlineExceeded) }

// forRetryer translates the error of an attempt that ran under ctx, and ended with trailer.
func forRetryer(ctx context.Context, err error, trailer metadata.MD) error {
	if !goesByStatus(err) {
		return err // another interceptor's, which the retryer classes as usual
	}
	advice := adviceOf(err)
	if len(trailer) > 0 {
		advice.cutOff = false // a handler has passed on the error of a call of its own
	}
	e := &attemptError{statusError: statusError{err}, wait: advice.wait}
	if advice.code == codes.Canceled || advice.code == codes.DeadlineExceeded {
		e.contextErr = contextErr(ctx)
	}
	// The retryer tells AttemptTimeout from the end of the caller's context.
	class := advice.class()
	e.retryable = class != retry.Fatal || e.contextErr != nil
	if class == retry.Throttle {
		return retry.Mark(e, class)
	}
	return e
}

// contextErr is ctx.Err, but goes by the clock for a deadline. A call can fail at its
// deadline a moment before the context has noticed.
func contextErr(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

// A restatedError wraps an error, and shows another status in place of that error's.
type restatedError struct {
	statusError
	status *status.Status
}

func (e *restatedError) GRPCStatus() *status.Status { return e.status }

// forCaller translates the error with which the retryer ended a call under ctx.
func forCaller(ctx context.Context, final error) error {
	switch e := final.(type) { //nolint:errorlint // Only the outermost error is this call's own.
	case *attemptError:
		return e.err
	case *retry.Error:
		return &restatedError{statusError{e}, statusOfStop(ctx, e)}
	}
	return final
}

// statusOfStop returns the status for the caller of a call under ctx whose retries have stopped.
func statusOfStop(ctx context.Context, stop *retry.Error) *status.Status {
	// A call that stops early, because a wait would outlast its deadline, keeps the server's status.
	stoppedEarly := stop.Last != nil && contextErr(ctx) == nil
	switch last := statusIn(stop.Last); {
	case stop.Reason == retry.Canceled:
		return status.New(codes.Canceled, stop.Error())
	case stop.Reason == retry.Deadline && !stoppedEarly:
		return status.New(codes.DeadlineExceeded, stop.Error())
	case last != nil:
		return last
	case stop.Reason == retry.Down && stop.Last == nil: // Adaptive never gave it a turn
		return status.New(codes.Unavailable, stop.Error())
	case errors.Is(stop.Last, context.DeadlineExceeded): // a stream's AttemptTimeout
		return status.New(codes.DeadlineExceeded, stop.Error())
	}
	return status.New(codes.Unknown, stop.Error())
}
