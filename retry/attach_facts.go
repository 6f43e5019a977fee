package retry

import (
	"errors"
	"fmt"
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

// sdkRetryAfter returns the wait that err's response asks for in X-Amz-Retry-After, if the
// SDK that built request obeys that header, as it has since v1.48.
func sdkRetryAfter(request any, err error) time.Duration {
	var answer *smithyhttp.ResponseError
	if !errors.As(err, &answer) || answer.Response == nil || answer.Response.Response == nil {
		return 0
	}
	ms, err := strconv.ParseUint(answer.Response.Header.Get("X-Amz-Retry-After"), 10, 63)
	if err != nil {
		return 0
	}
	var minor int
	_, version, _ := strings.Cut(headerOf(request, "User-Agent"), "aws-sdk-go-v2/")
	if _, err := fmt.Sscanf(version, "1.%d", &minor); err != nil || minor < 48 {
		return 0
	}
	return saturate.Duration(saturate.Mul(ms, uint64(time.Millisecond)))
}

// sdkMaxExtraSleep is the most that X-Amz-Retry-After can add to a backoff.
const sdkMaxExtraSleep = 5 * time.Second

// sdkSleep returns how long the SDK sleeps when RetryDelay says delay, and the server has asked for a wait.
func sdkSleep(delay, asked time.Duration) time.Duration {
	return min(max(delay, asked), saturate.AddDuration(delay, sdkMaxExtraSleep))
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
