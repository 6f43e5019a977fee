package retry

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/aws/smithy-go/middleware"
)

// Attach is a smithy-go API option: append it to a client's APIOptions.
//
// On a stack without the AWS SDK's retry step it adds one, at the front of Finalize, which assumes
// that the operation is safe to repeat, and rewinds the request's stream.
//
// On an SDK client, whose Retryer must be r or come from [Standard.With], it completes the SDK's
// own loop. These need it:
//
//   - Holding. A held retry is signed when it goes.
//   - Retiring an HTTP/1 connection that keeps failing.
//   - MaxInFlight, and all of Adaptive but its rate.
//   - A refund for a retry that is canceled during its backoff.
//   - Stopping at once, and for free, if a backoff would pass the deadline or a stream cannot be rewound.
//   - A deposit for a 4xx that blames the request. Only a request that was sent earns tokens.
//   - AttemptTimeout. It covers the upload, the wait for the answer, and a body that the SDK reads
//     itself, but not one that is handed to the caller. It leaves alone two-way event streams, and long
//     polls such as those of SQS, Step Functions and SWF.
//   - Complete events, and a [Watch] that sees more than a server's refusal.
//
// The SDK's loop does not see a throttle that Adaptive sends again, or a retry after [Progress]. Its
// logs, its metrics and its header Amz-Sdk-Request count those as part of one attempt, whose duration
// also includes holding and pacing. A long poll still sleeps for a backoff when the quota refuses.
//
// # Older SDKs
//
// With an older aws-sdk-go-v2, r brings the newer rules:
//
//   - Before v1.50, the SDK does not retry ExpiredToken. r does.
//   - Before v1.48, it charges 5 tokens, or 10 after a timeout, and waits up to 2 s before the first retry.
//     r charges 14, or 5 after a throttle, and waits up to 50 ms, or 1 s after a throttle.
//   - Before v1.48, it does not retry a 429 without a throttle's code. r does, unless the service has modeled it.
//   - Before v1.48, it ignores X-Amz-Retry-After. Attach obeys that, for up to 5 s beyond the backoff.
//   - Before v1.48, it gives DynamoDB 3 attempts, and has no BaseDelay. Newer ones give it 4.
//   - Before v1.37.1, it drops the service's error when the quota refuses. With r, errors.As finds it.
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
	return stack.Initialize.Add(&attachment{inside: insideSDKLoop{r, stack}}, middleware.After)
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
	inside insideSDKLoop // has the retryer and the stack
	once   sync.Once
	err    error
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
	r, stack := a.inside.r, a.inside.stack
	finalize := stack.Finalize
	remove(finalize, attemptID)
	remove(stack.Deserialize, sendID)

	err := stack.Deserialize.Add(sendStep{}, middleware.After)
	switch {
	case has(finalize, sdkRetryID):
		remove(finalize, callID)
		return errors.Join(err,
			finalize.Insert(aroundSDKLoop{r}, sdkRetryID, middleware.Before),
			finalize.Insert(&a.inside, sdkRetryID, middleware.After),
		)
	case !has(finalize, callID): // a later option has removed the SDK's loop, to turn retries off
		once := r.With(func(o *StandardOptions) { o.MaxAttempts = 1 })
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
	call, request := l.r.newCall(ctx), in.Request
	defer call.release()
	for call.admit(); call.stage == underWay; call.admit() {
		in.Request, err = freshRequest(request, call.sent > 0)
		if err != nil {
			call.abandon(&stop{NotReplayable, err})
			break
		}
		var res result
		out, metadata, res = call.send(&sending{Context: ctx}, in, next, l.r.opts.AttemptTimeout)
		call.conclude(&res, terms{replay: replayOf(request), maxAttempts: l.r.opts.MaxAttempts})
	}
	return out, metadata, call.final
}
