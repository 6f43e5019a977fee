package retryhttp

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/retry"
)

const shouldRetryHeader = "X-Should-Retry"

// Check is the default of [Options.Check]. It reads only the status and the headers.
//
//   - A 429, and a 403 whose headers name a wait, even one that is over, are [retry.Throttle].
//   - 408, 500, 502 to 504, 520 to 524 and 529 are [retry.Transient]. So is any other 4xx
//     or 5xx with "true" in X-Should-Retry or Stripe-Should-Retry.
//   - Any other 5xx is [retry.Fatal].
//   - The rest are accepted, and give nil.
//
// The error carries the wait that [RetryAfter] finds. With "false" in either of the two
// headers, it stops a retryer with [retry.ServerRefused].
func Check(resp *http.Response) error {
	status := resp.StatusCode
	if status < http.StatusBadRequest {
		return nil
	}
	class := classify.OfResponse(status, resp.Header)
	if class == classify.Fatal && status < http.StatusInternalServerError {
		return nil
	}
	failure := &statusError{answer: answerOf(resp), retryable: class != classify.Fatal}
	if class == classify.Throttle && status != http.StatusTooManyRequests { // the status alone does not tell
		return retry.Mark(failure, retry.Throttle)
	}
	return failure
}

// isThrottle reports whether the server turned the request away for its rate.
func isThrottle(resp *http.Response) bool {
	return classify.OfResponse(resp.StatusCode, resp.Header) == classify.Throttle
}

// An answer is a response as an error, with the methods that a retryer reads. Its text holds
// nothing that the server or the caller wrote.
type answer struct {
	status  int
	wait    time.Duration
	refused bool
}

func answerOf(resp *http.Response) answer {
	wait, _ := RetryAfter(resp.Header)
	return answer{status: resp.StatusCode, wait: wait, refused: classify.ShouldRetrySays(resp.Header, "false")}
}

func (a answer) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the server answered %d %s", a.status, http.StatusText(a.status)))
}
func (a answer) HTTPStatusCode() int       { return a.status }
func (a answer) RetryAfter() time.Duration { return a.wait }
func (a answer) RetryRefused() bool        { return a.refused }

// A statusError is Check's error. It is not marked, so that the user's Classify has a say.
type statusError struct {
	answer
	retryable bool
}

func (e *statusError) RetryableError() bool { return e.retryable }

// A rejection is the error of a Check, together with what the response's status and headers say.
type rejection struct {
	err    error
	answer answer
}

// reject returns the failure of an attempt whose response a Check has rejected with err.
func reject(resp *http.Response, err error) error {
	a := answerOf(resp)
	blamesRequest := a.status/100 == 4 && classify.OfStatus(a.status) == classify.Fatal
	if !blamesRequest {
		a.status = 0 // so that err alone decides the class
	}
	var hinted interface{ RetryAfter() time.Duration }
	if errors.As(err, &hinted) {
		a.wait = 0 // the user's wait stands, even if it is shorter
	}
	return &rejection{err, a}
}

func (e *rejection) Error() string   { return e.err.Error() }
func (e *rejection) Unwrap() []error { return []error{e.err, e.answer} }
