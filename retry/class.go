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
)

// String returns "fatal", "transient" or "throttle".
func (c Class) String() string {
	return nameOf("Class", int(c), "fatal", "transient", "throttle")
}

func nameOf(kind string, value int, names ...string) string {
	if value < 0 || value >= len(names) {
		return kind + "(" + strconv.Itoa(value) + ")"
	}
	return names[value]
}

func (c Class) retryable() bool { return c == Transient || c == Throttle }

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
	class := Classify(err)
	if class == Fatal {
		class = Throttle
	}
	return Mark(&hinted{err: err, hint: max(d, 0)}, class)
}

type marked struct {
	err   error
	class Class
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
