package retry

import (
	"strconv"
	"time"

	"github.com/retryquota/retryquota/internal/classify"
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

// Classify returns the class of err, judged by err and all that it wraps.
//
//   - [Throttle]: the AWS SDK's throttle error codes, and a 429 that the service did
//     not model.
//   - [Transient]: statuses 500, 502, 503 and 504, the SDK's other retryable codes,
//     timeouts, and connections that failed or broke.
//   - [Conflict]: SQLSTATE 40001 and 40P01.
//   - [Fatal]: nil, a name that does not exist, and any error that it does not know.
//
// The methods RetryableError, CanceledError and ConnectionError have their SDK
// meanings, and the outermost [Mark], [After] or [*Error] overrules everything.
//
// Its answers are the SDK's, with these departures:
//
//   - More network faults are Transient: a failed read or write on any system, an
//     HTTP/2 reset or GOAWAY, a response that is cut off, a proxy that cannot reach the
//     server, and driver.ErrBadConn. Most are known even after a wrap with %v.
//   - io.ErrUnexpectedEOF is Transient, and so is io.EOF inside a *url.Error or a
//     *net.OpError. A bare io.EOF is Fatal.
//   - TLS that cannot work is Fatal: a certificate that either side rejects, no common
//     version or cipher, or a server that does not speak TLS. So is an invalid port.
//   - An error is never classed by its text if it has a 4xx status, a SQLSTATE, or a gRPC
//     code that blames the request.
//   - A method SQLState() string decides by itself. Class 08, 53300 and 57P01 to 57P03
//     are Transient.
//   - The SDK's own errors for giving up (attempts spent, quota exceeded) are Fatal, so
//     that loops do not multiply.
func Classify(err error) Class { return Class(classify.Of(err)) }

// Mark returns err with its class fixed, whatever any Classify function would say.
// The outermost mark wins. The text is unchanged, and nil stays nil.
func Mark(err error, c Class) error { return classify.Mark(err, classify.Class(c)) }

// After returns err with the server's hint that it should not be asked again for
// d. Like [Mark], it fixes the class: the one that [Classify] gives, except that
// Fatal becomes Throttle. Nil stays nil.
//
// An error can also carry a hint, and leave its class open, by having a method
// RetryAfter() time.Duration.
func After(err error, d time.Duration) error { return classify.After(err, d) }

// Progress says that the attempt did part of the work before it failed with err, as
// when a batch comes back with some items unprocessed. The retry is then free, and the
// backoff and the count towards MaxAttempts start again, so only its context bounds a
// call that keeps progressing.
//
// err keeps its class, except that it becomes [Transient] if it is [Fatal] without a
// [Mark]. The text is unchanged, and nil stays nil.
func Progress(err error) error { return classify.Progress(err) }
