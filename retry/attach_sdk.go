package retry

import (
	"context"
	"errors"
	"time"

	"github.com/aws/smithy-go/middleware"

	"github.com/retryquota/retryquota/internal/classify"
)

// An attachedCall translates one run of the AWS SDK's loop into a Call, by a step before that loop
// and a step inside it. The loop itself stays, since it also corrects clock skew, numbers the
// attempts for the server, and applies the client's RetryMaxAttempts.
//
// An attempt is settled only when the loop asks for a retry or ends, since the client may
// have rules of its own for what to retry. The attachedCall is also the loop's context,
// which is how the retryer's methods find it.
type attachedCall struct {
	context.Context
	call Call

	request     any     // as it was before the loop copied it for an attempt
	first       sending // saves most calls an allocation
	rounds      int     // the attempts that the loop has counted
	maxAttempts int     // the loop's limit, once an attempt has shown it
	forgetDelay func()  // see leaveDelay

	latest    result
	metadata  middleware.Metadata // of the latest attempt
	unsettled bool                // the loop has yet to say what it makes of latest
}

func (c *attachedCall) Value(key any) any {
	if key == (attachedKey{c.call.r.dependency}) {
		return c
	}
	return c.Context.Value(key)
}

// attachedCall returns the call that ctx belongs to, or nil if the client has not been attached.
func (r *Standard) attachedCall(ctx context.Context) *attachedCall {
	call, _ := ctx.Value(attachedKey{r.dependency}).(*attachedCall)
	return call
}

// adopt makes a call that has not begun follow the options of r, which is the client's Retryer.
func (c *attachedCall) adopt(r *Standard) {
	if c.rounds == 0 && c.call.r != r {
		c.call = r.newCall(c.Context)
	}
}

// aroundSDKLoop is the step before the SDK's loop. It begins and ends the call.
type aroundSDKLoop struct{ r *Standard }

func (aroundSDKLoop) ID() string { return callID }

func (s aroundSDKLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	c := &attachedCall{Context: ctx, call: s.r.newCall(ctx), request: in.Request}
	defer c.call.release()
	out, metadata, err = next.HandleFinalize(c, in)
	return out, metadata, c.finish(err)
}

// insideSDKLoop is the first step within the SDK's loop. It admits and judges each attempt.
type insideSDKLoop struct {
	r     *Standard
	stack *middleware.Stack
}

func (*insideSDKLoop) ID() string { return attemptID }

// HandleFinalize makes one round of the SDK's loop. A round is usually one attempt. It has none
// if the attempt is not admitted, and several if the SDK's loop would miscount them.
func (s *insideSDKLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	c := s.r.attachedCall(ctx)
	call := &c.call
	c.beginRound()
	limit := call.r.opts.AttemptTimeout
	if limit > 0 && waitsByDesign(s.stack) {
		limit = 0
	}
	call.attempt.sdkHasSlept = true
	for call.admit(); call.stage == underWay; call.admit() {
		out, c.metadata, c.latest = call.send(c.newSending(ctx), in, next, limit)
		c.maxAttempts = call.r.opts.MaxAttempts
		if n, ok := sdkMaxAttempts(in.Request); ok {
			c.maxAttempts = n
		}
		if !c.loopWouldMiscount() {
			c.unsettled = true
			return out, c.metadata, c.latest.err
		}
		in.Request = c.prepareResend(in.Request)
	}
	return out, c.metadata, call.final
}

// beginRound takes the call back from the SDK's loop.
func (c *attachedCall) beginRound() {
	c.rounds++
	c.dropDelay()
	if c.unsettled { // the client's Retryer is not ours, and has retried without asking
		c.unsettled = false
		c.call.settle(&c.latest, c.maxAttempts)
		c.call.plan(attempt{})
	}
}

// newSending returns the context for the coming attempt.
func (c *attachedCall) newSending(ctx context.Context) *sending {
	if c.call.sent > 0 { // the HTTP client may still be using c.first
		return &sending{Context: ctx}
	}
	c.first.Context = ctx
	return &c.first
}

// loopWouldMiscount reports whether to hide the latest failure from the SDK's loop. Either the
// failure uses up no attempt, or the loop has run out of attempts while the call has some left
// because Progress restarted its count.
func (c *attachedCall) loopWouldMiscount() bool {
	call, res := &c.call, &c.latest
	if res.Progress || call.r.waives(res, &call.pacing, c.maxAttempts) {
		return true
	}
	loopEndsTooSoon := c.rounds >= c.maxAttempts && call.used+1 < c.maxAttempts
	return loopEndsTooSoon && res.class() != Fatal
}

// prepareResend decides on a retry that the loop does not see, and returns its request.
func (c *attachedCall) prepareResend(failed any) any {
	c.call.conclude(&c.latest, terms{replayOf(c.request), c.maxAttempts, sdkSleepAfter(c.latest.err)})
	if c.call.stage == over {
		return nil
	}
	request, err := freshRequest(c.request, true)
	if err != nil {
		c.call.abandon(&stop{NotReplayable, err})
	}
	copyHeader(request, failed, sdkAttemptHeader)
	return request
}

// buyRetry decides on the retry that the SDK's loop asks for after opErr, and pays for it. It
// returns the call's error if the call is over.
func (c *attachedCall) buyRetry(opErr error) error {
	call, sleep := &c.call, sdkSleepAfter(opErr)
	if c.unsettled {
		c.unsettled = false
		if !c.latest.cutShort {
			c.latest.makeRetryable() // by a rule of the client's own, such as for clock skew
		}
		maxAttempts := max(c.maxAttempts, c.rounds+1) // the loop would not ask if it had none left
		call.conclude(&c.latest, terms{replayOf(c.request), maxAttempts, sleep})
		if call.stage == pending {
			if why := call.awaitTokens(); why != nil {
				call.abandon(why)
			}
		}
	}
	c.forgetDelay = call.r.leaveDelay(opErr, c.loopDelay(sleep != nil))
	return call.final
}

// loopDelay returns what RetryDelay is to tell the SDK's loop. sdkAddsHint says that the loop
// lengthens that by itself, to what the server has asked for.
func (c *attachedCall) loopDelay(sdkAddsHint bool) time.Duration {
	a := &c.call.attempt
	delay := a.delay()
	if sdkAddsHint {
		delay = a.backoff
	}
	final, stopped := c.call.final.(*Error) //nolint:errorlint // a stop is never wrapped
	if !stopped {
		return delay
	}
	// After any stop, the SDK makes a long poll sleep, so that a loop around it does not spin. Keep
	// that sleep only if the quota has refused, and only what the call has not waited already.
	if final.Reason != QuotaExceeded {
		return 0
	}
	return a.remaining(delay)
}

// dropDelay withdraws a delay that the loop has not asked for.
func (c *attachedCall) dropDelay() {
	if c.forgetDelay != nil {
		c.forgetDelay()
		c.forgetDelay = nil
	}
}

// finish ends the call that the SDK's loop ended with err, and returns its error.
func (c *attachedCall) finish(err error) error {
	c.dropDelay()
	call := &c.call
	switch {
	case call.stage == over: // it ended first, and so ended the loop
	case c.unsettled:
		c.settleLastAttempt(err)
	case c.Err() != nil: // the context ended while the loop slept
		why := contextEnd(c.Context)
		if errors.Is(err, why.cause) {
			why.cause = err // the SDK's RequestCanceledError, which callers look for
		}
		call.abandon(why)
	case call.sent > 0: // the stream would not rewind
		call.abandon(&stop{NotReplayable, err})
	default: // the loop failed before its first attempt
		call.Abandon()
		return err
	}
	return call.final
}

// settleLastAttempt ends the call whose loop has asked for no retry, and has returned err.
func (c *attachedCall) settleLastAttempt(err error) {
	call, noRetry := &c.call, terms{replay: ReplayNever, maxAttempts: 1}
	switch {
	case classify.IsSDKGiveUp(err) && !c.latest.GaveUp: // this loop has run out of attempts, and not one beneath it
		c.latest.makeRetryable()
		call.conclude(&c.latest, noRetry)
		call.final.(*Error).Last = err //nolint:errorlint // callers look for the SDK's MaxAttemptsError, which wraps the last failure
	case err == nil, c.latest.cutShort:
		call.conclude(&c.latest, noRetry)
	default: // the client's rules do not retry this error, whatever ours say
		call.settle(&c.latest, noRetry.maxAttempts)
		call.end(Failed, 0, err)
	}
}
