// Package toolate has the error of a limiter that cannot admit a call before its deadline.
package toolate

import "context"

// Error returns an error that matches context.DeadlineExceeded and, unless it is nil,
// refusal. A retryer classes it as Fatal, although it retries other timeouts: nothing was
// sent, so the error says nothing about the dependency.
func Error(refusal error) error { return lateError{refusal} }

type lateError struct{ refusal error }

func (e lateError) Error() string {
	if e.refusal == nil {
		return context.DeadlineExceeded.Error()
	}
	return e.refusal.Error() + ": " + context.DeadlineExceeded.Error()
}

func (e lateError) Unwrap() []error {
	if e.refusal == nil {
		return []error{context.DeadlineExceeded}
	}
	return []error{e.refusal, context.DeadlineExceeded}
}

func (lateError) RetryableError() bool { return false }
