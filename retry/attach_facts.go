package retry

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/internal/saturate"
)

// This file has what Attach must know of the AWS SDK. This module does not import the SDK,
// so it reads these facts from the stack and from headers.

// The IDs of steps in a smithy-go stack.
const (
	sdkRetryID = "Retry"

	attachmentID = "retryquota.Attach"
	callID       = "retryquota.Call"
	attemptID    = "retryquota.Attempt"
	sendID       = "retryquota.Send"
)

// A phase is one of a stack's five lists of steps, such as Finalize.
type phase[Step any] interface {
	Get(id string) (Step, bool)
	Remove(id string) (Step, error)
}

func has[Step any](p phase[Step], id string) bool {
	_, ok := p.Get(id)
	return ok
}

func isPresigner(id string) bool { return strings.HasPrefix(id, "Presign") }

// waitsByDesign reports whether a healthy service may take any time to answer the operation.
func waitsByDesign(stack *middleware.Stack) bool {
	switch stack.ID() {
	case "ReceiveMessage", "GetActivityTask", "PollForActivityTask", "PollForDecisionTask":
		return true // the long polls of SQS, Step Functions and SWF, which older SDKs do not mark
	}
	// EventStreamBuildMiddleware hands a two-way stream to the caller before the service has answered,
	// and the service may not answer until the caller sends an event.
	return has(stack.Initialize, "SetLongPollingContext") || has(stack.Build, "EventStreamBuildMiddleware")
}

// sdkAttemptHeader is where the SDK tells the server "attempt=1; max=3".
const sdkAttemptHeader = "Amz-Sdk-Request"

// sdkMaxAttempts returns the limit of the loop that has sent request. RetryMaxAttempts
// can make that differ from the retryer's.
func sdkMaxAttempts(request any) (n int, ok bool) {
	header := headerOf(request, sdkAttemptHeader)
	_, value, _ := strings.Cut(header, "max=")
	value, _, _ = strings.Cut(value, ";")
	if n, err := strconv.Atoi(value); err == nil && n > 0 {
		return n, true
	}
	return math.MaxInt, header != ""
}

// sdkSleepAfter returns how long the SDK sleeps for a backoff, if err's response asks for a wait
// in X-Amz-Retry-After, and otherwise nil. The header adds at most 5 s. SDKs before v1.48
// ignore it, and the retry then waits for the rest when it is admitted.
func sdkSleepAfter(err error) func(backoff time.Duration) time.Duration {
	var answer *smithyhttp.ResponseError
	if !errors.As(err, &answer) {
		return nil
	}
	if answer.Response == nil || answer.Response.Response == nil {
		return nil
	}
	ms, err := strconv.ParseUint(answer.Response.Header.Get("X-Amz-Retry-After"), 10, 63)
	if err != nil {
		return nil
	}
	asked := saturate.Duration(saturate.Mul(ms, uint64(time.Millisecond)))
	return func(backoff time.Duration) time.Duration {
		return min(max(backoff, asked), saturate.AddDuration(backoff, 5*time.Second))
	}
}

func headerOf(request any, name string) string {
	if req, ok := request.(*smithyhttp.Request); ok {
		return req.Header.Get(name)
	}
	return ""
}

func copyHeader(to, from any, name string) {
	if req, ok := to.(*smithyhttp.Request); ok && headerOf(from, name) != "" {
		req.Header.Set(name, headerOf(from, name))
	}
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

// replayOf says whether request may be sent again. Only a stream that cannot be rewound prevents that.
func replayOf(request any) Replay {
	req, ok := request.(*smithyhttp.Request)
	if !ok || req.GetStream() == nil {
		return ReplaySafe
	}
	if req.IsStreamSeekable() {
		return ReplaySafe
	}
	return ReplayNever
}
