package retry

import (
	"context"
	"errors"
	"time"

	"github.com/aws/smithy-go/middleware"
)

// An attachedCall follows one run of the AWS SDK's loop, by a step before that loop and a step
// inside it. The loop itself stays, since it also corrects clock skew, numbers the attempts for
// the server, and applies the client's RetryMaxAttempts.
//
// An attempt is settled only when the loop asks for a retry or ends, since the client may
// have rules of its own for what to retry. The attachedCall is also the loop's context,
// which is how the retryer's methods find it.
type attachedCall struct {
	context.Context
	Call

	request     any                 // as it was before the loop copied it for an attempt
	first       sending             // saves most calls an allocation
	metadata    middleware.Metadata // of the latest attempt
	rounds      int                 // the attempts that the loop has counted
	unsettled   bool                // an attempt has been recorded, and not settled
	forgetDelay func()              // see leaveDelay
}

// attachedKey is the context key of a dependency's attachedCall.
type attachedKey struct{ *dependency }

func (c *attachedCall) Value(key any) any {
	if key == (attachedKey{c.r.dependency}) {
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

type aroundSDKLoop struct{ *attachment }

func (aroundSDKLoop) ID() string { return callID }

func (s aroundSDKLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	call := &attachedCall{Context: ctx, Call: s.r.begin(ctx), request: in.Request}
	out, metadata, err = next.HandleFinalize(call, in)
	return out, metadata, call.finish(err)
}

type insideSDKLoop struct{ *attachment }

func (insideSDKLoop) ID() string { return attemptID }

// HandleFinalize makes one round of the SDK's loop. A round is usually one attempt. It has none
// if the call ends while held, and several if the SDK's loop would miscount them.
func (s insideSDKLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	c := s.r.attachedCall(ctx)
	c.beginRound()
	limit := c.r.opts.AttemptTimeout
	if limit > 0 && waitsByDesign(s.stack) {
		limit = 0
	}
	for c.Wait() == nil {
		out, c.metadata = c.send(c.newSending(ctx), in, next, limit)
		if n, ok := sdkMaxAttempts(in.Request); ok {
			c.limitAttempts(n)
		}
		if !c.loopWouldMiscount() {
			c.unsettled = true
			return out, c.metadata, c.last.err
		}
		in.Request = c.prepareResend(in.Request)
	}
	return out, c.metadata, c.final
}

// beginRound takes the call back from the SDK's loop, which has slept out the delay.
func (c *attachedCall) beginRound() {
	c.rounds++
	c.dropDelay()
	c.attempt.decidedAt = time.Time{} // so that Wait does not sleep the delay again
	if c.unsettled {
		// The client's Retryer is not ours, and has retried without asking.
		c.unsettled = false
		c.settle()
		c.attempt = attempt{}
	}
}

func (c *attachedCall) newSending(ctx context.Context) *sending {
	if c.sent > 0 { // the HTTP client may still be using c.first
		return &sending{Context: ctx}
	}
	c.first.Context = ctx
	return &c.first
}

// loopWouldMiscount reports whether to hide the latest failure from the SDK's loop. Either the
// failure uses up no attempt, or the loop has run out of attempts while the call has some left
// because Progress restarted its count.
func (c *attachedCall) loopWouldMiscount() bool {
	return c.uncounted || c.last.class.retryable() && c.rounds >= c.maxAttempts && c.used < c.maxAttempts
}

// prepareResend decides on a retry that the loop does not see, and returns its request.
func (c *attachedCall) prepareResend(failed any) any {
	asked := sdkRetryAfter(c.request, c.last.err)
	c.last.hint = max(c.last.hint, min(asked, sdkMaxExtraSleep, c.r.opts.MaxHint))
	c.settle()
	c.proceed(replayOf(c.request))
	if c.over {
		return nil
	}
	request, err := freshRequest(c.request, true)
	if err != nil {
		c.abandon(NotReplayable, err)
	}
	copyHeader(request, failed, sdkAttemptHeader)
	return request
}

// buyRetry decides on the retry that the SDK's loop asks for after opErr, and pays for it. It
// returns the call's error if the call is over.
func (c *attachedCall) buyRetry(opErr error) error {
	heldBefore := c.holding.total
	if c.unsettled {
		c.unsettled = false
		if !c.cutShort {
			c.last.retryBySDK()
		}
		c.maxAttempts = max(c.maxAttempts, c.rounds+1) // the loop would not ask otherwise
		asked := sdkRetryAfter(c.request, opErr)
		c.sdkSleep = func(delay time.Duration) time.Duration { return sdkSleep(delay, asked) }
		c.settle()
		c.proceed(replayOf(c.request))
		if !c.over {
			c.queueForTokens()
		}
		c.sdkSleep = nil
	}

	// After any stop, the SDK makes a long poll sleep, so that a loop around it does not spin. Keep
	// that sleep only if the quota has refused and the call has not paused already.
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

// finish ends the call that the SDK's loop ended with err, and returns its error.
func (c *attachedCall) finish(err error) error {
	c.dropDelay()
	switch {
	case c.over:
	case c.unsettled && err != nil && isSDKGiveUp(err) && !c.last.gaveUp:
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
