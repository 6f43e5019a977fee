// Package token has the parts that every quota's GetToken is made of.
package token

// Free is the release func of a token that cost nothing.
func Free() error { return nil }

// Canceled wraps the error of a context that ended before tokens were taken.
func Canceled(err error) error { return canceledError{err} }

type canceledError struct{ err error }

func (e canceledError) Error() string { return "no retry token taken: " + e.err.Error() }
func (e canceledError) Unwrap() error { return e.err }

// CanceledError tells the AWS SDK's retryer, and ours, not to retry.
func (canceledError) CanceledError() bool { return true }
