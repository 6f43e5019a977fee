package classify

import "time"

// Mark returns err with its class fixed. Nil stays nil.
func Mark(err error, c Class) error {
	if err == nil {
		return nil
	}
	return &marked{err: err, class: c}
}

// After returns err with a hint, and with its class fixed. Nil stays nil.
func After(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	var t traits
	t.read(err)
	m := &marked{err: &hinted{err: err, hint: max(d, 0)}, class: t.afterProgress(t.class(err))}
	if m.class == Fatal {
		m.class, m.serverMayHaveActed = Throttle, true
	}
	if t.rpc.class == Conflict && t.mark == nil { // an aborted call may have done part of its work
		m.serverMayHaveActed = true
	}
	return m
}

// Progress returns err with the news that its attempt did part of the work. Nil stays nil.
func Progress(err error) error {
	if err == nil {
		return nil
	}
	return &progressed{err}
}

// A progressed is the error of an attempt that did part of the work.
type progressed struct{ err error }

func (p *progressed) Error() string { return p.err.Error() }
func (p *progressed) Unwrap() error { return p.err }

// Timeout keeps Progress from hiding a timeout from *url.Error, which does not unwrap.
func (p *progressed) Timeout() bool { return IsTimeout(p.err) }

// A marked is an error whose class is fixed.
type marked struct {
	err   error
	class Class

	// serverMayHaveActed is set if After chose a class that usually means that the server did
	// nothing, for an error that does not show this. A request that is not idempotent is then not repeated.
	serverMayHaveActed bool
}

func (m *marked) Error() string { return m.err.Error() }
func (m *marked) Unwrap() error { return m.err }

// RetryableError shows the mark to the AWS SDK's own retryer.
func (m *marked) RetryableError() bool { return m.class.Retryable() }

// Timeout keeps the mark from hiding a timeout from *url.Error, which does not unwrap.
func (m *marked) Timeout() bool { return IsTimeout(m.err) }

// A hinted is an error with the wait that the server asked for.
type hinted struct {
	err  error
	hint time.Duration
}

func (h *hinted) Error() string             { return h.err.Error() }
func (h *hinted) Unwrap() error             { return h.err }
func (h *hinted) RetryAfter() time.Duration { return h.hint }

// Stop is embedded in retry.Error, the error of a loop that has given up. This package cannot import
// that type, so it knows it by Stop's method.
type Stop struct{}

func (Stop) stopped() {}
