package retryhttp

import (
	"net/url"

	"github.com/retryquota/retryquota/internal/redact"
	"github.com/retryquota/retryquota/retry"
)

// A transportError is an attempt that got no response. It shows the base's error to a
// retryer as http.Client would, inside a *url.Error, so that it is classed as under retry.Do.
type transportError struct{ err error }

func (e *transportError) Error() string { return redact.Error(e.err) }
func (e *transportError) Unwrap() error { return &url.Error{Op: "RoundTrip", Err: e.err} }

// errorOfUnsent is the error of a call whose next attempt could not be sent, because of err.
func errorOfUnsent(err, lastFailure error) error {
	if lastFailure != nil {
		err = &unsentError{err, lastFailure}
	}
	return retry.Mark(err, retry.Fatal)
}

// An unsentError says why a retry was not sent, and how the attempt before it failed.
type unsentError struct{ cause, last error }

func (e *unsentError) Error() string {
	return redact.Error(e.last) + "; not retried: " + redact.Error(e.cause)
}
func (e *unsentError) Unwrap() []error { return []error{e.cause, e.last} }
