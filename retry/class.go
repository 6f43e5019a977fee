package retry

import (
	"strconv"
	"time"
)

// A Class says whether an error is worth a retry, and at what price.
type Class int

const (
	// Fatal errors are not retried.
	Fatal Class = iota
	// Transient errors are faults that may pass, such as a 503 or a lost connection.
	Transient
	// Throttle errors ask the client to slow down. Their retries cost less and
	// wait longer.
	Throttle
	// Conflict errors say that another caller got there first, as when a transaction
	// cannot be serialized. The dependency is healthy, so their retries are free.
	Conflict
)

// String returns "fatal", "transient", "throttle" or "conflict".
func (c Class) String() string {
	return nameOf("Class", int(c), "fatal", "transient", "throttle", "conflict")
}

func nameOf(kind string, value int, names ...string) string {
	if value < 0 || value >= len(names) {
		return kind + "(" + strconv.Itoa(value) + ")"
	}
	return names[value]
}

func (c Class) retryable() bool { return c == Transient || c == Throttle || c == Conflict }

// Mark returns err with its class fixed, whatever any Classify function would say.
// The outermost mark wins. The text is unchanged, and nil stays nil.
func Mark(err error, c Class) error {
	if err == nil {
		return nil
	}
	return &marked{err: err, class: c}
}

// After returns err with the server's hint that it should not be asked again for
// d. Like [Mark], it fixes the class: the one that [Classify] gives, except that
// Fatal becomes Throttle. Nil stays nil.
//
// An error can also carry a hint, and leave its class open, by having a method
// RetryAfter() time.Duration.
func After(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	m := &marked{err: &hinted{err: err, hint: max(d, 0)}, class: Classify(err)}
	if m.class == Fatal {
		m.class, m.guessed = Throttle, true
	}
	return m
}

// Progress says that the attempt did part of the work before it failed with err, as
// when a batch comes back with some items unprocessed. The retry is then free, and the
// backoff and the count towards MaxAttempts start again, so only its context bounds a
// call that keeps progressing.
//
// err keeps its class, except that it becomes [Transient] if it is [Fatal] without a
// [Mark]. The text is unchanged, and nil stays nil.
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
func (p *progressed) Timeout() bool { return isTimeout(p.err) }

type marked struct {
	err     error
	class   Class
	guessed bool // the class is Throttle only because After was given a hint
}

func (m *marked) Error() string { return m.err.Error() }
func (m *marked) Unwrap() error { return m.err }

// RetryableError shows the mark to the AWS SDK's own retryer.
func (m *marked) RetryableError() bool { return m.class.retryable() }

// Timeout keeps the mark from hiding a timeout from *url.Error, which does not unwrap.
func (m *marked) Timeout() bool { return isTimeout(m.err) }

type hinted struct {
	err  error
	hint time.Duration
}

func (h *hinted) Error() string             { return h.err.Error() }
func (h *hinted) Unwrap() error             { return h.err }
func (h *hinted) RetryAfter() time.Duration { return h.hint }
