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
		m.class, m.guessed = Throttle, true
	}
	if t.rpc.class == Conflict && t.mark == nil { // an aborted call may have done part of its work
		m.guessed = true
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

type progressed struct{ err error }

func (p *progressed) Error() string { return p.err.Error() }
func (p *progressed) Unwrap() error { return p.err }

// Timeout keeps Progress from hiding a timeout from *url.Error, which does not unwrap.
func (p *progressed) Timeout() bool { return IsTimeout(p.err) }

type marked struct {
	err     error
	class   Class
	guessed bool // After chose the class, and the error does not show that the server did nothing
}

func (m *marked) Error() string { return m.err.Error() }
func (m *marked) Unwrap() error { return m.err }

// RetryableError shows the mark to the AWS SDK's own retryer.
func (m *marked) RetryableError() bool { return m.class.Retryable() }

// Timeout keeps the mark from hiding a timeout from *url.Error, which does not unwrap.
func (m *marked) Timeout() bool { return IsTimeout(m.err) }

type hinted struct {
	err  error
	hint time.Duration
}

func (h *hinted) Error() string             { return h.err.Error() }
func (h *hinted) Unwrap() error             { return h.err }
func (h *hinted) RetryAfter() time.Duration { return h.hint }

// Stop is embedded in retry.Error, which this package cannot import, so that the walk knows an
// inner loop's stop.
type Stop struct{}

func (Stop) stopped() {}

// IsTimeout reports whether the first error in err's tree with a method Timeout says true.
func IsTimeout(err error) bool {
	var t traits
	t.collect(err, covered{}) // which, unlike errors.As, gets out of a cycle
	return t.visited < maxVisits && t.timeout != nil && ask(t.timeout.Timeout)
}
