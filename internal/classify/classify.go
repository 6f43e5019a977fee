package classify

import "time"

// A Class says whether an error is worth a retry. The classes are documented on retry.Class, which
// takes its values from here.
type Class int

// The classes. Where two parts of an error disagree, the later class in this list wins.
const (
	Fatal Class = iota
	Transient
	Throttle
	Conflict
)

// Retryable reports whether c is a class whose errors are retried.
func (c Class) Retryable() bool { return Transient <= c && c <= Conflict }

// Of returns the class of err, judged by err and all that it wraps.
func Of(err error) Class {
	var t traits
	t.read(err)
	return t.afterProgress(t.class(err))
}

// Facts is an attempt's error, as a retryer reads it.
type Facts struct {
	Class Class
	Hint  time.Duration // the wait that the server asked for
	Stop  error         // an inner loop's *retry.Error, unless a mark or Progress wraps it

	GaveUp   bool // an inner loop gave up: ours, an SDK's, or a quota
	Marked   bool // Mark, After or a method RetryableError fixed the class
	Progress bool // the attempt did part of the work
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
	class := t.afterProgress(t.classWith(custom, err))

	saidNotRetryable := class == Fatal && t.retryable == saysNo
	serverDidNothing := class == Throttle || class == Conflict
	if t.mark != nil && t.mark.serverMayHaveActed {
		serverDidNothing = false
	}
	return Facts{
		Class:      class,
		Hint:       t.hint,
		Stop:       t.stop,
		GaveUp:     t.stop != nil || t.gaveUp,
		Marked:     t.mark != nil || saidNotRetryable,
		Progress:   t.progress && t.stop == nil,
		Refused:    t.refused,
		Rejected:   serverDidNothing,
		Answer:     t.answer(),
		Status:     t.status,
		Headerless: t.hasResponse && !t.hasHeaders,
	}
}

// IsTimeout reports whether the first error in err's tree with a method Timeout says true.
func IsTimeout(err error) bool {
	var t traits
	t.read(err) // errors.As would never get out of a cycle
	return !t.hasCycle() && t.saysTimeout()
}
