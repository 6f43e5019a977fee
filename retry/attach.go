package retry

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// The IDs of steps in a smithy-go stack.
const (
	sdkRetryID = "Retry"

	placeID   = "retryquota.Place"
	callID    = "retryquota.Call"
	attemptID = "retryquota.Attempt"
	sendID    = "retryquota.Send"
)

// Attach is a smithy-go API option: append it to a client's APIOptions.
//
// On an AWS SDK client, whose Retryer must be r or come from [Standard.With], it
// completes the SDK's own loop. It holds retries while the service is down; refunds a
// retry that is canceled during its backoff, which the SDK does not; stops at once when
// a backoff would pass the deadline; applies AttemptTimeout; and reports every [Event]
// in full.
//
// On a stack without the SDK's retry step it adds one, which assumes that the
// operation is safe to repeat, and rewinds the request's stream.
//
// On both, a response body that is handed to the caller outlives AttemptTimeout.
func (r *Standard) Attach(stack *middleware.Stack) error {
	if _, ok := stack.Initialize.Get(placeID); ok { // the last Attach wins
		_, _ = stack.Initialize.Remove(placeID)
	}
	if _, ok := stack.Finalize.Get(sdkRetryID); !ok {
		if err := r.placeSteps(stack); err != nil {
			return err
		}
	}
	return stack.Initialize.Add(&placeStep{r: r, stack: stack}, middleware.After)
}

// A placeStep puts our steps on either side of the SDK's retry step when the stack runs.
// Until then, later API options could put steps of their own in between.
type placeStep struct {
	r     *Standard
	stack *middleware.Stack
	once  sync.Once
	err   error
}

func (*placeStep) ID() string { return placeID }

func (p *placeStep) HandleInitialize(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (
	out middleware.InitializeOutput, metadata middleware.Metadata, err error,
) {
	p.once.Do(func() {
		_, hasSDKLoop := p.stack.Finalize.Get(sdkRetryID)
		_, hasOurLoop := p.stack.Finalize.Get(callID)
		if hasSDKLoop || !hasOurLoop {
			p.err = p.r.placeSteps(p.stack)
		}
	})
	if p.err != nil {
		return out, metadata, p.err
	}
	return next.HandleInitialize(ctx, in)
}

func (r *Standard) placeSteps(stack *middleware.Stack) error {
	for _, id := range [...]string{callID, attemptID} {
		if _, ok := stack.Finalize.Get(id); ok {
			_, _ = stack.Finalize.Remove(id)
		}
	}
	if _, ok := stack.Deserialize.Get(sendID); ok {
		_, _ = stack.Deserialize.Remove(sendID)
	}

	if _, ok := stack.Finalize.Get(sdkRetryID); ok {
		return errors.Join(
			stack.Finalize.Insert(aroundSDKLoop{r}, sdkRetryID, middleware.Before),
			stack.Finalize.Insert(insideSDKLoop{r}, sdkRetryID, middleware.After),
			stack.Deserialize.Add(sendStep{}, middleware.After),
		)
	}
	if slices.ContainsFunc(stack.Finalize.List(), isPresigner) {
		return nil // nothing is sent, so there is nothing to retry or to wait for
	}
	return errors.Join(
		stack.Finalize.Add(plainLoop{r}, middleware.Before),
		stack.Deserialize.Add(sendStep{}, middleware.After),
	)
}

func isPresigner(id string) bool { return strings.HasPrefix(id, "Presign") }

// plainLoop is the retry step of a stack that has none of its own.
type plainLoop struct{ r *Standard }

func (plainLoop) ID() string { return callID }

func (l plainLoop) HandleFinalize(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, err error,
) {
	call, request := l.r.Begin(ctx), in.Request
	for !call.over && call.Wait() == nil {
		in.Request, err = freshRequest(request, call.sent > 0)
		if err != nil {
			call.abandon(NotReplayable, err)
			break
		}
		out, metadata = call.send(ctx, in, next)
		call.settle()
		call.proceed(replayOf(request))
	}
	return out, metadata, call.final
}

// freshRequest returns a copy of request for one attempt, since later steps sign it and add
// headers. Before a retry it rewinds the stream.
func freshRequest(request any, isRetry bool) (any, error) {
	if req, ok := request.(*smithyhttp.Request); ok {
		request = req.Clone()
	}
	if stream, ok := request.(interface{ RewindStream() error }); ok && isRetry {
		return request, stream.RewindStream()
	}
	return request, nil
}

func replayOf(request any) Replay {
	if req, ok := request.(*smithyhttp.Request); ok && req.GetStream() != nil && !req.IsStreamSeekable() {
		return ReplayNever
	}
	return ReplaySafe
}
