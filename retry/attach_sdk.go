package retry

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/internal/saturate"
)

// An attachedCall follows one run of the AWS SDK's loop, from a step on each side
// of it. The loop itself stays, since it also corrects clock skew, numbers the
// attempts for the server, and applies the client's RetryMaxAttempts.
type attachedCall struct {
	Call
	rewindable bool
	unsent     bool          // a retry has been paid for, and not sent yet
	backoff    time.Duration // for RetryDelay to return
	stopped    *Error
}

// attachedKey is the context key of a retryer's attachedCall.
type attachedKey struct{ r *Standard }

func (r *Standard) attachedCall(ctx context.Context) *attachedCall {
	call, _ := ctx.Value(attachedKey{r}).(*attachedCall)
	return call
}

// An attachedError leads RetryDelay, which gets no context, to its call.
type attachedError struct {
	err  error
	call *attachedCall
}

func (e *attachedError) Error() string { return e.err.Error() }
func (e *attachedError) Unwrap() error { return e.err }

func (r *Standard) aroundSDKLoop(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	call := &attachedCall{Call: r.Begin(ctx), rewindable: canRewind(in.Request)}
	out, metadata, err = next.HandleFinalize(context.WithValue(ctx, attachedKey{r}, call), in)
	return out, metadata, call.finish(err)
}

func (r *Standard) insideSDKLoop(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	call := r.attachedCall(ctx)
	call.attempts++
	call.unsent = false
	// A credentials client further down may share r, and must not find this call.
	out, metadata, err = r.send(context.WithValue(ctx, attachedKey{r}, nil), in, next)
	if err == nil {
		call.last = failure{}
		return out, metadata, nil
	}
	call.fail(err, false)
	return out, metadata, &attachedError{err: err, call: call}
}

// buyRetry is Call.buyRetry, with the checks that the SDK leaves out.
func (c *attachedCall) buyRetry(f failure) *Error {
	c.last.class = f.class // the SDK may have found clock skew since
	var err error
	switch c.backoff, err = c.r.delay(c.attempts, c.last); {
	case c.ctx.Err() != nil:
		c.stopped = c.stopForContext()
	case !c.rewindable:
		c.stopped = c.stop(NotReplayable, nil)
	case err != nil:
		c.stopped = c.stop(AttemptsSpent, err)
	default:
		if c.stopped = c.Call.buyRetry(sdkSleep(c.backoff, f.err)); c.stopped == nil {
			c.backoff = min(c.backoff, c.delay)
		}
	}
	// After any stop, the SDK has a long poll sleep, so that a loop around it does not
	// spin. That is wanted only when the quota has refused.
	if c.unsent = c.stopped == nil; !c.unsent && c.stopped.Reason != QuotaExceeded {
		c.backoff = 0
	}
	return c.stopped
}

// sdkSleep returns how long the SDK sleeps when RetryDelay says delay: the server
// can add up to 5 s, by a header in milliseconds.
func sdkSleep(delay time.Duration, err error) time.Duration {
	var answer *smithyhttp.ResponseError
	if !errors.As(err, &answer) || answer.Response == nil || answer.Response.Response == nil {
		return delay
	}
	ms, err := strconv.ParseUint(answer.Response.Header.Get("X-Amz-Retry-After"), 10, 63)
	if err != nil {
		return delay
	}
	asked := saturate.Duration(saturate.Mul(ms, uint64(time.Millisecond)))
	return min(max(delay, asked), saturate.AddDuration(delay, 5*time.Second))
}

// finish settles the call that the SDK's loop ended with err, and returns its error.
func (c *attachedCall) finish(err error) error {
	switch {
	case c.stopped != nil:
		stop := *c.stopped
		stop.omitLast = false
		return &stop
	case c.unsent && c.ctx.Err() != nil:
		reason, cause := contextEnd(c.ctx)
		c.abandon(reason)
		if errors.Is(err, cause) {
			cause = err // the SDK's RequestCanceledError, which callers look for
		}
		return c.newError(reason, cause)
	case c.unsent: // the stream would not rewind
		c.abandon(NotReplayable)
		return c.newError(NotReplayable, err)
	case c.attempts == 0:
		c.Abandon()
	case err == nil:
		c.end(Succeeded, 0)
	case isSDKGiveUp(err):
		c.end(Stopped, AttemptsSpent)
	default:
		c.end(Failed, 0)
	}
	if failed, ok := err.(*attachedError); ok { //nolint:errorlint // only a bare one can be taken off
		return failed.err
	}
	return err
}
