// Package classify reads an error: its class, and what else a retryer needs to know of it. The
// rules are documented on retry.Classify.
//
// It works in two steps. One walk over the error's tree, in traits.go, notes all that matters.
// Then traits.class, in this file, decides. The walk hands each error to http.go, rpc.go,
// drivers.go and network.go, which know one source of errors each. They read the types of
// packages that this module does not import by reflection, through shape.go.
package classify

import (
	"net/http"
	"time"

	"github.com/aws/smithy-go"
)

// A Class is a retry.Class.
type Class int

// The classes, with the values that package retry gives them.
const (
	Fatal Class = iota
	Transient
	Throttle
	Conflict
)

// Retryable reports whether c is a class whose errors are retried.
func (c Class) Retryable() bool { return c == Transient || c == Throttle || c == Conflict }

// Of returns the class of err, judged by err and all that it wraps.
func Of(err error) Class {
	var t traits
	t.read(err)
	return t.afterProgress(t.class(err))
}

// Facts is an attempt's error, as a retryer reads it.
type Facts struct {
	Class Class
	Hint  time.Duration
	Stop  error // an inner loop's *retry.Error, unless a mark or Progress wraps it

	GaveUp   bool // an inner loop gave up: ours, an SDK's, or a quota
	Marked   bool // Mark, After or a method RetryableError fixed the class
	Progress bool
	Refused  bool // the server said not to retry
	Rejected bool // the class says that the server did not act
	Answer   Answer

	// Status is that of the dependency's HTTP response, or 0 if the error has none.
	Status int

	// Headerless says that the error was made of an HTTP response, but lacks the headers
	// that would show whether retryhttp has stopped at that response.
	Headerless bool
}

// Examine classes err, and collects what else a retryer needs to know of it. custom is the user's
// Classify, or nil for [Of].
func Examine(err error, custom func(error) Class) Facts {
	t := traits{wantsHint: true}
	t.read(err)
	f := Facts{
		Hint: t.hint, Stop: t.stop, GaveUp: t.stop != nil || t.gaveUp,
		Marked: t.mark != nil, Progress: t.progress && t.stop == nil, Refused: t.refused,
		Answer: t.answer(), Status: t.status, Headerless: t.hasReply && !t.hasHeaders,
	}
	if custom == nil || t.mark != nil || t.stop != nil || err == nil {
		f.Class = t.class(err)
	} else if class := custom(err); class.Retryable() {
		f.Class = class
	}
	f.Class = t.afterProgress(f.Class)
	f.Marked = f.Marked || f.Class == Fatal && t.retryable.said && !t.retryable.yes
	f.Rejected = (f.Class == Throttle || f.Class == Conflict) && (t.mark == nil || !t.mark.guessed)
	return f
}

// afterProgress returns what class becomes if the error also reports Progress.
func (t *traits) afterProgress(class Class) Class {
	if class == Fatal && t.progress && t.mark == nil && t.stop == nil {
		return Transient
	}
	return class
}

// class gives the class of err, whose traits t holds. The first rule that applies decides.
func (t *traits) class(err error) Class {
	switch {
	case t.stop != nil:
		return Fatal
	case t.mark != nil && t.mark.class.Retryable():
		return t.mark.class
	case t.mark != nil, err == nil, t.gaveUp, t.visited == maxVisits, t.canceled != nil && ask(t.canceled.CanceledError):
		return Fatal
	case t.database.known && !t.retryable.said:
		return t.database.class
	case t.retryable.yes && t.serviceClass() == Throttle:
		return Throttle
	case t.retryable.yes:
		// Never a Conflict, which would let a request that is not idempotent be sent again. retrygrpc
		// says yes to an Aborted that names a wait, though the handler may have done part of its work.
		return Transient
	case t.retryable.said, t.network.hopeless:
		return Fatal
	}
	if class := t.serviceClass(); class != Fatal {
		return class
	}
	// The error's text is read last, because building it is slow.
	if t.faultByType() || t.faultByText(err) {
		return Transient
	}
	return Fatal
}

// serviceClass is the class that the service's own answer calls for.
func (t *traits) serviceClass() Class {
	class := t.statusClass
	switch {
	case t.status == 0:
		class = t.rpc.class
	case t.api != nil && !t.sdkRetriesStatus():
		class = Fatal
	}
	if t.code != nil {
		class = max(class, classOfCode(ask(t.code.ErrorCode)))
	}
	return class
}

// sdkRetriesStatus reports whether the AWS SDK, which retries fewer statuses, goes by that of t.api.
func (t *traits) sdkRetriesStatus() bool {
	_, unmodeled := t.api.(*smithy.GenericAPIError)
	return t.status == http.StatusTooManyRequests && unmodeled ||
		t.status >= http.StatusInternalServerError && t.status <= http.StatusGatewayTimeout
}

func classOfCode(code string) Class {
	switch code {
	case "ExpiredToken", "InvalidToken", "RequestTimeout", "RequestTimeoutException":
		return Transient
	case "BandwidthLimitExceeded", "EC2ThrottledException", "LimitExceededException",
		"PriorRequestNotComplete", "ProvisionedThroughputExceededException",
		"RequestLimitExceeded", "RequestThrottled", "RequestThrottledException",
		"SlowDown", "ThrottledException", "Throttling", "ThrottlingException",
		"TooManyRequestsException", "TransactionInProgressException":
		return Throttle
	}
	return Fatal
}
