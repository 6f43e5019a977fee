package retry

import (
	"fmt"
	"strings"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/internal/redact"
)

// A Reason says why a call that could have been retried was not.
type Reason int

const (
	// AttemptsSpent means that the call has made all its attempts.
	AttemptsSpent Reason = iota + 1
	// QuotaExceeded means that the quota would not pay for a retry.
	QuotaExceeded
	// Deadline means that the context's deadline has passed, or would have
	// before the retry.
	Deadline
	// Canceled means that the context was canceled.
	Canceled
	// HintTooLong means that the server asked for a wait above MaxHint.
	HintTooLong
	// NotReplayable means that the request cannot be sent again, or not safely.
	NotReplayable
	// Down means that the call waited for its turn under Adaptive while every request was
	// throttled for twice MaxHint.
	Down
	// ServerRefused means that a retry would have followed, but the server said not
	// to. An error carries that refusal in a method RetryRefused() bool.
	ServerRefused
)

// String returns the reason as a label, such as "quota_exceeded". The zero Reason
// is "none".
func (r Reason) String() string {
	return nameOf("Reason", int(r), "none", "attempts_spent", "quota_exceeded", "deadline", "canceled", "hint_too_long", "not_replayable",
		"down", "server_refused")
}

// An Error reports that retries stopped. errors.Is and errors.As reach both the
// last failure and the cause of the stop, such as a QuotaExceededError or the
// context's error. It is itself [Fatal], so nested loops do not multiply.
//
// When the caller's context ends during an attempt, the Reason is [Deadline] or [Canceled]. An
// op's own error still comes back unchanged then if it is Fatal and marked, or the dependency's
// answer, or an unknown error of a first attempt.
type Error struct {
	Reason   Reason
	Attempts int   // how many were sent; 0 under the AWS SDK without Attach, where it is not known
	Last     error // the last attempt's error; nil if there was no attempt

	stopMark //nolint:unused // its method is what package classify looks for

	name     string
	cause    error
	omitLast bool // the AWS SDK prints Last beside this error

	suggestAdaptive bool
}

// stopMark is how package classify knows an Error.
type stopMark = classify.Stop //nolint:unused // Error embeds it

// newError returns the error of a call that has sent that many attempts, and ends after last.
func (o *StandardOptions) newError(why *stop, last *result, sent int) *Error {
	drainedByThrottles := why.reason == QuotaExceeded && last.class() == Throttle
	return &Error{
		Reason: why.reason, Attempts: sent, Last: last.err, name: o.Name, cause: why.cause,
		suggestAdaptive: drainedByThrottles && !o.Adaptive,
	}
}

// Error gives the last failure, then why it was not retried. URLs in the failure
// lose their user, query and fragment, where secrets travel.
func (e *Error) Error() string {
	var b strings.Builder
	if e.Last != nil && !e.omitLast {
		b.WriteString(redact.Error(e.Last) + "; ")
	}
	b.WriteString("gave up")
	if e.name != "" {
		fmt.Fprintf(&b, " on %q", e.name)
	}
	if e.Attempts == 1 {
		b.WriteString(" after 1 attempt")
	} else if e.Attempts > 1 {
		fmt.Fprintf(&b, " after %d attempts", e.Attempts)
	}
	switch e.Reason {
	case QuotaExceeded:
		b.WriteString(" (this client's decision, not the server's)")
	case NotReplayable:
		b.WriteString(": the request cannot safely be sent again")
	case Down:
		b.WriteString(": the dependency is down")
	case ServerRefused:
		b.WriteString(": the server said not to retry")
	}
	if e.cause != nil {
		b.WriteString(": " + redact.Error(e.cause))
	}
	if e.suggestAdaptive {
		b.WriteString("; to slow down to the server's limit instead, set Adaptive in retry.StandardOptions")
	}
	return b.String()
}

// Unwrap returns the last failure and the cause of the stop, leaving out any that is nil.
func (e *Error) Unwrap() []error {
	errs := make([]error, 0, 2)
	for _, err := range []error{e.Last, e.cause} {
		if err != nil {
			errs = append(errs, err)
		}
	}
	return errs
}

// RetryableError returns false, which tells an enclosing AWS SDK loop to stop too.
func (*Error) RetryableError() bool { return false }

// Timeout reports whether the call ran out of time, or its last attempt did.
// *url.Error asks this of the error that it wraps, and looks no deeper.
func (e *Error) Timeout() bool {
	switch e.Reason {
	case Deadline:
		return true
	case Canceled:
		return false
	}
	return classify.IsTimeout(e.Last)
}
