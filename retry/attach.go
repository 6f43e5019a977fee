package retry

import (
	"context"
	"errors"
	"io"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/internal/attempt"
)

// The IDs of steps in a smithy-go stack.
const (
	sdkRetryID   = "Retry"
	sdkPresignID = "PresignHTTPRequest"

	placeID   = "retryquota.Place"
	callID    = "retryquota.Call"
	attemptID = "retryquota.Attempt"
	bodyID    = "retryquota.Body"
)

// Attach is a smithy-go API option: append it to a client's APIOptions.
//
// On an AWS SDK client, whose Retryer must also be r, it completes the SDK's own
// loop. It refunds a retry that is canceled during its backoff, which the SDK does
// not; stops at once when a backoff would pass the deadline; applies
// AttemptTimeout; and reports every [Event] in full.
//
// On a stack without the SDK's retry step it adds one, which assumes that the
// operation is safe to repeat, and rewinds the request's stream.
//
// On both, a response body that is handed to the caller outlives AttemptTimeout.
func (r *Standard) Attach(stack *middleware.Stack) error {
	if _, ok := stack.Finalize.Get(sdkPresignID); ok {
		return nil // nothing is sent, so nothing must be earned
	}
	// Later API options may put steps of their own next to the SDK's retry step, so ours
	// take their places again when the stack runs.
	again := func(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (
		out middleware.InitializeOutput, metadata middleware.Metadata, err error,
	) {
		if _, ok := stack.Finalize.Get(sdkRetryID); ok {
			if err := r.placeSteps(stack); err != nil {
				return out, metadata, err
			}
		}
		return next.HandleInitialize(ctx, in)
	}
	if _, ok := stack.Initialize.Get(placeID); ok {
		_, _ = stack.Initialize.Remove(placeID)
	}
	return errors.Join(r.placeSteps(stack), stack.Initialize.Add(middleware.InitializeMiddlewareFunc(placeID, again), middleware.After))
}

func (r *Standard) placeSteps(stack *middleware.Stack) error {
	// The last Attach wins.
	for _, id := range [...]string{callID, attemptID} {
		if _, ok := stack.Finalize.Get(id); ok {
			_, _ = stack.Finalize.Remove(id)
		}
	}
	if _, ok := stack.Deserialize.Get(bodyID); ok {
		_, _ = stack.Deserialize.Remove(bodyID)
	}

	if r.opts.AttemptTimeout > 0 {
		if err := stack.Deserialize.Add(middleware.DeserializeMiddlewareFunc(bodyID, handOverBody), middleware.After); err != nil {
			return err
		}
	}
	if _, ok := stack.Finalize.Get(sdkRetryID); !ok {
		return stack.Finalize.Add(middleware.FinalizeMiddlewareFunc(callID, r.loop), middleware.Before)
	}
	return errors.Join(
		stack.Finalize.Insert(middleware.FinalizeMiddlewareFunc(callID, r.aroundSDKLoop), sdkRetryID, middleware.Before),
		stack.Finalize.Insert(middleware.FinalizeMiddlewareFunc(attemptID, r.insideSDKLoop), sdkRetryID, middleware.After),
	)
}

// loop is the retry step of a plain stack.
func (r *Standard) loop(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	call := r.Begin(ctx)
	if ctx.Err() != nil {
		return out, metadata, call.interrupt()
	}
	req, isHTTP := in.Request.(*smithyhttp.Request)
	for {
		if isHTTP {
			in.Request = req.Clone() // later steps sign it and add headers
		}
		out, metadata, err = r.send(ctx, in, next)
		if again, final := call.next(err, canRewind(in.Request)); !again {
			return out, metadata, final
		}
		if stream, ok := in.Request.(interface{ RewindStream() error }); ok {
			if err := stream.RewindStream(); err != nil {
				call.abandon(NotReplayable)
				return out, metadata, call.newError(NotReplayable, err)
			}
		}
	}
}

func canRewind(request any) bool {
	req, ok := request.(*smithyhttp.Request)
	return !ok || req.GetStream() == nil || req.IsStreamSeekable()
}

// timedSend is an attempt under AttemptTimeout, as handOverBody finds it.
type timedSend struct {
	*attempt.Timer
	body io.Closer // the response's, if there is one
}

type timedSendKey struct{}

// send makes one attempt.
func (r *Standard) send(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	if r.opts.AttemptTimeout == 0 {
		return next.HandleFinalize(ctx, in)
	}
	timedCtx, timer := attempt.Start(ctx, r.opts.AttemptTimeout)
	timed := &timedSend{Timer: timer}
	out, metadata, err = next.HandleFinalize(context.WithValue(timedCtx, timedSendKey{}, timed), in)
	timeout := timer.Stop()
	if timeout != nil && err == nil && timed.body != nil && !timer.BodyClosed() {
		_ = timed.body.Close() // the caller would get a stream that has been cut off
		out, err = middleware.FinalizeOutput{}, timeout
	}
	if err != nil || timed.body == nil {
		timer.Release()
	}
	// smithy-go reports the timeout as a cancellation, which it was not.
	if timeout != nil && ctx.Err() == nil && (errors.Is(err, context.Canceled) || errors.Is(err, timeout)) {
		err = Mark(timeout, Transient)
	}
	return out, metadata, err
}

// handOverBody keeps an attempt's context alive until its response body is closed.
func handOverBody(ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler) (
	out middleware.DeserializeOutput, metadata middleware.Metadata, err error,
) {
	out, metadata, err = next.HandleDeserialize(ctx, in)
	timed, _ := ctx.Value(timedSendKey{}).(*timedSend)
	if resp, ok := out.RawResponse.(*smithyhttp.Response); ok && timed != nil && err == nil && resp.Body != nil {
		resp.Body = timed.ReleaseWith(resp.Body)
		timed.body = resp.Body
	}
	return out, metadata, err
}
