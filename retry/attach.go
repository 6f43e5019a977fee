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

	attachmentID = "retryquota.Attach"
	callID       = "retryquota.Call"
	attemptID    = "retryquota.Attempt"
	sendID       = "retryquota.Send"
)

// Attach is a smithy-go API option: append it to a client's APIOptions.
//
// On an AWS SDK client, whose Retryer must be r or come from [Standard.With], it
// completes the SDK's own loop. It holds retries while the service is down; refunds a
// retry that is canceled during its backoff, which the SDK does not; stops at once when
// a backoff would pass the deadline; applies AttemptTimeout, except to long polls and
// two-way event streams; and reports every [Event] in full.
//
// On a stack without the SDK's retry step it adds one, which assumes that the
// operation is safe to repeat, and rewinds the request's stream.
//
// On both, a response body that is handed to the caller outlives AttemptTimeout.
func (r *Standard) Attach(stack *middleware.Stack) error {
	// Remove the steps of an earlier Attach, so that only the last one applies.
	remove(stack.Initialize, attachmentID)
	remove(stack.Finalize, callID)

	if !has(stack.Finalize, sdkRetryID) {
		if slices.ContainsFunc(stack.Finalize.List(), isPresigner) {
			return nil // nothing is sent, so there is nothing to retry, to wait for or to earn
		}
		if err := stack.Finalize.Add(plainLoop{r}, middleware.Before); err != nil {
			return err
		}
	}
	return stack.Initialize.Add(&attachment{r: r, stack: stack}, middleware.After)
}

func isPresigner(id string) bool { return strings.HasPrefix(id, "Presign") }

// A phase is one of a stack's five lists of steps, such as Finalize.
type phase[Step any] interface {
	Get(id string) (Step, bool)
	Remove(id string) (Step, error)
}

func has[Step any](p phase[Step], id string) bool {
	_, ok := p.Get(id)
	return ok
}

func remove[Step any](p phase[Step], id string) {
	if has(p, id) { // Remove would spend allocations on an error
		_, _ = p.Remove(id)
	}
}

// An attachment is the step that places our other steps, when the stack first runs. If they were
// placed sooner, later API options could put steps of their own between ours and their
// neighbours.
type attachment struct {
	r     *Standard
	stack *middleware.Stack
	once  sync.Once
	err   error
}

func (*attachment) ID() string { return attachmentID }

func (a *attachment) HandleInitialize(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (
	out middleware.InitializeOutput, metadata middleware.Metadata, err error,
) {
	a.once.Do(func() { a.err = a.placeSteps() })
	if a.err != nil {
		return out, metadata, a.err
	}
	return next.HandleInitialize(ctx, in)
}

func (a *attachment) placeSteps() error {
	finalize := a.stack.Finalize
	remove(finalize, attemptID)
	remove(a.stack.Deserialize, sendID)

	err := a.stack.Deserialize.Add(sendStep{}, middleware.After)
	switch {
	case has(finalize, sdkRetryID):
		remove(finalize, callID)
		return errors.Join(err,
			finalize.Insert(aroundSDKLoop{a}, sdkRetryID, middleware.Before),
			finalize.Insert(insideSDKLoop{a}, sdkRetryID, middleware.After),
		)
	case !has(finalize, callID): // a later option has removed the SDK's loop, to turn retries off
		once := a.r.With(func(o *StandardOptions) { o.MaxAttempts = 1 })
		return errors.Join(err, finalize.Add(plainLoop{once}, middleware.Before))
	}
	return err
}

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
		out, metadata = call.send(&sending{Context: ctx}, in, next, l.r.opts.AttemptTimeout)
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
