package retry

import (
	"context"
	"errors"
	"reflect"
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
	call.attempt.loopHasSlept = true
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
		c.call.settle(c.latest, c.maxAttempts)
		c.call.plan(attempt{})
	}
}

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
	c.call.conclude(c.latest, terms{replayOf(c.request), c.maxAttempts, sdkSleepAfter(c.latest.err)})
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
		call.conclude(c.latest, terms{replayOf(c.request), max(c.maxAttempts, c.rounds+1), sleep}) // the loop would not ask otherwise
		if call.stage == pending {
			if why := call.awaitTokens(); why != nil {
				call.abandon(why)
			}
		}
	}

	delay := call.attempt.delay()
	if sleep != nil {
		delay = call.attempt.backoff // which the SDK lengthens by itself
	}
	// After any stop, the SDK makes a long poll sleep, so that a loop around it does not spin. Keep
	// that sleep only if the quota has refused, and only what the call has not waited already.
	if final, ok := call.final.(*Error); ok { //nolint:errorlint // a stop is never wrapped
		if delay = call.attempt.remaining(delay); final.Reason != QuotaExceeded {
			delay = 0
		}
	}
	c.forgetDelay = call.r.leaveDelay(opErr, delay)
	return call.final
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
	call, last := &c.call, terms{replay: ReplayNever, maxAttempts: 1}
	switch {
	case call.stage == over:
	case c.unsettled && err != nil && classify.IsSDKGiveUp(err) && !c.latest.GaveUp:
		c.latest.makeRetryable()
		call.conclude(c.latest, last)
		call.final.(*Error).Last = err //nolint:errorlint // callers look for the SDK's MaxAttemptsError, which wraps the last failure
	case c.unsettled && (err == nil || c.latest.cutShort):
		call.conclude(c.latest, last)
	case c.unsettled:
		call.settle(c.latest, last.maxAttempts)
		call.end(Failed, 0, err)
	case c.Err() != nil:
		why := contextEnd(c.Context)
		if errors.Is(err, why.cause) {
			why.cause = err // the SDK's RequestCanceledError, which callers look for
		}
		call.abandon(why)
	case call.sent > 0: // the stream would not rewind
		call.abandon(&stop{NotReplayable, err})
	default:
		call.Abandon()
		return err
	}
	return call.final
}

// leaveDelay makes the next RetryDelay for opErr return delay, unless forget is called first.
// RetryDelay gets no context, so only the error can lead it to what an attached call has decided.
func (d *dependency) leaveDelay(opErr error, delay time.Duration) (forget func()) {
	key := delayKey(opErr)
	d.sdkDelays.Store(key, &delay)
	return func() { d.sdkDelays.CompareAndDelete(key, &delay) }
}

func (d *dependency) takeDelay(opErr error) (time.Duration, bool) {
	if delay, ok := d.sdkDelays.LoadAndDelete(delayKey(opErr)); ok {
		return *delay.(*time.Duration), true
	}
	return 0, false
}

// delayKey returns err if it is a pointer, as the SDK makes one for each attempt. Other errors may not
// do as keys, so their type stands in. Calls with one key at one instant may swap their delays, or
// draw new ones.
func delayKey(err error) any {
	if t := reflect.TypeOf(err); t != nil && t.Kind() != reflect.Pointer {
		return t
	}
	return err
}
