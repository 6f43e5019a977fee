package retry

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/internal/saturate"
)

// sdkAttemptHeader is where the SDK tells the server "attempt=1; max=3".
const sdkAttemptHeader = "Amz-Sdk-Request"

// An attachedCall follows one run of the AWS SDK's loop, from a step on each side
// of it. The loop itself stays, since it also corrects clock skew, numbers the
// attempts for the server, and applies the client's RetryMaxAttempts.
//
// An attempt is settled only when the loop asks for a retry or ends, since the client may
// have rules of its own for what to retry. The attachedCall is also the loop's context,
// which is how the retryer's methods find it.
type attachedCall struct {
	context.Context
	Call

	key         attachedKey
	request     any    // as it was before the loop copied it for an attempt
	unsettled   bool   // an attempt has been recorded, and not settled
	forgetDelay func() // see leaveDelay
}

// attachedKey is the context key of a dependency's attachedCall.
type attachedKey struct{ *dependency }

func (c *attachedCall) Value(key any) any {
	if key == c.key {
		return c
	}
	return c.Context.Value(key)
}

func (r *Standard) attachedCall(ctx context.Context) *attachedCall {
	call, _ := ctx.Value(attachedKey{r.dependency}).(*attachedCall)
	return call
}

// adopt makes the call follow the options of r, which is the client's Retryer.
func (c *attachedCall) adopt(r *Standard) {
	if c.r != r {
		c.r, c.maxAttempts = r, r.opts.MaxAttempts
	}
}

type aroundSDKLoop struct{ r *Standard }

func (aroundSDKLoop) ID() string { return callID }

func (s aroundSDKLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	call := &attachedCall{Context: ctx, Call: s.r.Begin(ctx), key: attachedKey{s.r.dependency}, request: in.Request}
	out, metadata, err = next.HandleFinalize(call, in)
	return out, metadata, call.finish(err)
}

type insideSDKLoop struct{ r *Standard }

func (insideSDKLoop) ID() string { return attemptID }

// HandleFinalize makes one attempt of the SDK's loop. After a failure that uses up no
// attempt it sends again by itself, because the loop would count that one.
func (s insideSDKLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	c := s.r.attachedCall(ctx)
	c.resume()
	for c.Wait() == nil {
		out, metadata = c.send(ctx, in, next)
		if c.last.err != nil {
			c.readMaxAttempts(in.Request)
		}
		if !c.uncounted {
			c.unsettled = true
			return out, metadata, c.last.err
		}
		c.settle()
		c.proceed(replayOf(c.request))
		if !c.over {
			in.Request = c.requestAfter(in.Request)
		}
	}
	return out, metadata, c.final
}

// resume takes the call back from the SDK's loop, which has slept out the delay.
func (c *attachedCall) resume() {
	c.dropDelay()
	c.attempt.decidedAt = time.Time{} // long ago
	if c.unsettled {                  // the client's Retryer is not ours, and has retried without asking
		c.unsettled = false
		c.settle()
		c.attempt = attempt{}
	}
}

// requestAfter returns the request to send in place of one that has just failed.
func (c *attachedCall) requestAfter(failed any) any {
	request, err := freshRequest(c.request, true)
	if err != nil {
		c.abandon(NotReplayable, err)
	}
	if req, ok := request.(*smithyhttp.Request); ok && headerOf(failed, sdkAttemptHeader) != "" {
		req.Header.Set(sdkAttemptHeader, headerOf(failed, sdkAttemptHeader))
	}
	return request
}

// readMaxAttempts learns the loop's own limit, which RetryMaxAttempts may have changed.
func (c *attachedCall) readMaxAttempts(request any) {
	_, value, _ := strings.Cut(headerOf(request, sdkAttemptHeader), "max=")
	value, _, _ = strings.Cut(value, ";")
	if n, err := strconv.Atoi(value); err == nil && n > 0 {
		c.maxAttempts = n
	}
}

func headerOf(request any, name string) string {
	if req, ok := request.(*smithyhttp.Request); ok {
		return req.Header.Get(name)
	}
	return ""
}

// buyRetry answers the loop's wish to retry after opErr, and returns the call's error if it is over.
func (c *attachedCall) buyRetry(opErr error) error {
	heldBefore := c.holding.total
	if c.unsettled {
		c.unsettled = false
		c.last.retryBySDK()
		c.maxAttempts = max(c.maxAttempts, c.sent+1) // the loop would not ask otherwise
		c.sdkSleep = func(delay time.Duration) time.Duration { return sdkSleep(delay, opErr) }
		c.settle()
		c.proceed(replayOf(c.request))
		if !c.over {
			c.queueForTokens()
		}
		c.sdkSleep = nil
	}

	// After any stop, the SDK has a long poll sleep, so that a loop around it does not
	// spin. That is wanted only when the quota has refused, and the call has not paused for that.
	delay := c.attempt.delay()
	if stop, ok := c.final.(*Error); ok && (stop.Reason != QuotaExceeded || c.holding.total > heldBefore) { //nolint:errorlint // a stop is never wrapped
		delay = 0
	}
	c.forgetDelay = c.r.leaveDelay(opErr, delay)
	return c.final
}

func (c *attachedCall) dropDelay() {
	if c.forgetDelay != nil {
		c.forgetDelay()
		c.forgetDelay = nil
	}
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

// finish ends the call that the SDK's loop ended with err, and returns its error.
func (c *attachedCall) finish(err error) error {
	c.dropDelay()
	switch {
	case c.over:
	case c.unsettled && err != nil && isSDKGiveUp(err):
		c.last.retryBySDK()
		c.maxAttempts = c.used
		c.settle()
		c.proceed(ReplayNever)
		c.final.(*Error).Last = err //nolint:errorlint // callers look for the SDK's MaxAttemptsError, which wraps the last failure
	case c.unsettled && (err == nil || c.cutShort):
		c.settle()
		c.proceed(ReplayNever)
	case c.unsettled:
		c.settle()
		c.end(Failed, 0, err)
	case c.ctx.Err() != nil:
		reason, cause := contextEnd(c.ctx)
		if errors.Is(err, cause) {
			cause = err // the SDK's RequestCanceledError, which callers look for
		}
		c.abandon(reason, cause)
	case c.sent > 0: // the stream would not rewind
		c.abandon(NotReplayable, err)
	default:
		c.Abandon()
		return err
	}
	return c.final
}
