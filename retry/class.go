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
	Fatal Class = Class(classify.Fatal)
	// Transient errors are faults that may pass, such as a 503 or a lost connection.
	Transient Class = Class(classify.Transient)
	// Throttle errors ask the client to slow down. Their retries cost less and
	// wait longer.
	Throttle Class = Class(classify.Throttle)
	// Conflict errors say that another caller got there first, as when a transaction
	// cannot be serialized. The dependency is healthy, so their retries are free.
	Conflict Class = Class(classify.Conflict)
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

// Classify returns the class of err, judged by err and all that it wraps. Nil is [Fatal], and so
// is any error that it does not know. The outermost [Mark], [After] or [*Error] overrules
// everything below.
//
// # HTTP
//
// A 429 is [Throttle], and so is a 403 that names a wait. 408, 500, 502 to 504, 520 to 524 and 529
// are [Transient], and so is any other 4xx or 5xx with "true" in X-Should-Retry. A retryer obeys the
// wait in the error's headers. The status may be in:
//
//   - a method HTTPStatusCode, StatusCode or HTTPCode that returns an int;
//   - an exported field StatusCode or HTTPStatusCode, or one of type *http.Response;
//   - a field Code, beside a field Header as in googleapi, or in genai's APIError;
//   - Kubernetes' ErrStatus.
//
// Some clients' errors say more than their status:
//
//   - googleapi: a 403 with the reason rateLimitExceeded or userRateLimitExceeded is Throttle.
//   - go-github: a secondary rate limit is Throttle. If it names no wait, the wait is a minute. The
//     client itself may refuse requests until the hourly reset, unless you give it a minute with
//     WithMaxSecondaryRateLimitRetryAfterDuration.
//   - genai: a RetryInfo among the details gives the wait.
//   - Kubernetes: a 409 with the reason Conflict is [Conflict]. The op must read the object again.
//
// So that retries do not multiply, the error is Fatal if its headers show that retryhttp stopped
// at it, that the server sent "X-Should-Retry: false", or that the SDK of OpenAI or Anthropic has
// retried it. Inside a *url.Error, a status known by its shape is taken for a token endpoint's,
// and is Transient or Fatal.
//
// # gRPC, connect and etcd
//
// Unavailable is Transient, and Aborted is Conflict. The interceptors of retrygrpc have their
// own rules.
//
// # Databases
//
// These errors are classed by their code alone. For transactions, use package retrysql.
//
//   - A method SQLState() string, as in pgx and lib/pq, or bun's pgdriver: 40001, 40P01 and 55P03 are
//     Conflict. Class 08, 25P03, 53300, 57P01 to 57P03 and 57P05 are Transient, as is driver.ErrBadConn.
//   - go-sql-driver/mysql: 1020, 1205 and 1213 are Conflict. 1040, 1053 and 1927 are Transient.
//   - mattn/go-sqlite3 and modernc.org/sqlite: BUSY and LOCKED_SHAREDCACHE are Conflict.
//   - go-redis: TxFailedErr is Conflict. LOADING, READONLY, MASTERDOWN, CLUSTERDOWN, TRYAGAIN,
//     NOREPLICAS, UNBLOCKED, BUSY, EXECABORT, "max number of clients" and ErrPoolTimeout are Transient.
//
// # The network
//
// Timeouts are Transient, and so are connections that failed or broke: a failed read or write on
// any system, an HTTP/2 reset or GOAWAY, a response that is cut off, or a proxy that cannot reach
// the server. Most are known even after a wrap with %v, but the text is not read if the error has
// a 4xx status, or a gRPC code that blames the request. io.ErrUnexpectedEOF is Transient. io.EOF
// is so only inside a *url.Error or a *net.OpError.
//
// What cannot work is Fatal: a name that does not exist, an invalid port, a certificate that either
// side rejects, no common TLS version or cipher, or a server that does not speak TLS.
//
// # The AWS SDK
//
// Its throttle codes are Throttle, and its other retryable codes Transient. An error with a
// smithy.APIError keeps the SDK's statuses: 500, 502 to 504, and a 429 that the service did not
// model. The methods RetryableError, CanceledError and ConnectionError have their SDK meanings.
// The SDK's own errors for giving up are Fatal, so that loops do not multiply.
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
// call that keeps progressing. A MaxAttempts of 1 still means one attempt.
//
// err keeps its class, except that it becomes [Transient] if it is [Fatal] without a
// [Mark]. The text is unchanged, and nil stays nil.
func Progress(err error) error { return classify.Progress(err) }
