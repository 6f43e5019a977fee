package retry

import (
	"net/http"
	"time"

	"github.com/aws/smithy-go"
)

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
func Classify(err error) Class {
	var t traits
	t.collect(err, covered{})
	return t.afterProgress(t.class(err))
}

// A failure is an attempt's error, as a retryer reads it.
type failure struct {
	err   error
	class Class
	hint  time.Duration

	status   int    // the HTTP status; 0 if there is none
	sqlState string // "" if there is none

	stop     *Error // an inner loop's stop, unless a mark or Progress wraps it
	gaveUp   bool   // an inner loop gave up: ours, the AWS SDK's, or a quota
	marked   bool   // Mark, After or a method RetryableError fixed the class
	progress bool
	refused  bool // the server said not to retry
	rejected bool // the class says that the server did not act
	waived   bool // a throttle that costs nothing, under Adaptive; set by the call
}

// examine classes err, and collects what else a retryer needs to know of it.
func (r *Standard) examine(err error) failure {
	var t traits
	t.collect(err, covered{})
	f := failure{
		err: err, hint: t.hint, stop: t.stop, gaveUp: t.stop != nil || t.gaveUp,
		marked: t.mark != nil, progress: t.progress && t.stop == nil, refused: t.refused,
	}
	if t.status != nil {
		f.status = t.status.HTTPStatusCode()
	}
	if t.sql != nil {
		f.sqlState = t.sql.SQLState()
	}
	if t.mark != nil || t.stop != nil || err == nil {
		f.class = t.class(err)
	} else if class := r.opts.Classify(err); class.retryable() {
		f.class = class
	}
	f.class = t.afterProgress(f.class)
	f.marked = f.marked || f.class == Fatal && t.retryable != nil && !t.retryable.RetryableError()
	f.rejected = (f.class == Throttle || f.class == Conflict) && (t.mark == nil || !t.mark.guessed)
	return f
}

// afterProgress returns what class becomes if the error also reports Progress.
func (t *traits) afterProgress(class Class) Class {
	if class == Fatal && t.progress && t.mark == nil && t.stop == nil {
		return Transient
	}
	return class
}

// class gives the class of err, whose traits t holds. The first rule that applies decides.
func (t *traits) class(err error) Class {
	switch {
	case t.stop != nil:
		return Fatal
	case t.mark != nil && t.mark.class.retryable():
		return t.mark.class
	case t.mark != nil, err == nil, t.gaveUp, t.canceled != nil && t.canceled.CanceledError():
		return Fatal
	case t.sql != nil && t.sql.SQLState() != "" && t.retryable == nil:
		return classOfSQLState(t.sql.SQLState())
	case t.retryable != nil && t.retryable.RetryableError():
		return max(t.serviceClass(), Transient)
	case t.retryable != nil, t.network.hopeless:
		return Fatal
	}
	if class := t.serviceClass(); class != Fatal {
		return class
	}
	// The error's text is read last, because building it is slow.
	if t.faultByType() || t.faultByText(err) {
		return Transient
	}
	return Fatal
}

// serviceClass is the class that the service's own answer calls for.
func (t *traits) serviceClass() Class {
	class := Fatal
	if t.code != nil {
		class = classOfCode(t.code.ErrorCode())
	}
	if t.status != nil {
		switch t.status.HTTPStatusCode() {
		case http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
			class = max(class, Transient)
		case http.StatusTooManyRequests:
			if _, generic := t.api.(*smithy.GenericAPIError); generic || t.api == nil {
				class = Throttle
			}
		}
	}
	return class
}

func classOfCode(code string) Class {
	switch code {
	case "ExpiredToken", "InvalidToken", "RequestTimeout", "RequestTimeoutException":
		return Transient
	case "BandwidthLimitExceeded", "EC2ThrottledException", "LimitExceededException",
		"PriorRequestNotComplete", "ProvisionedThroughputExceededException",
		"RequestLimitExceeded", "RequestThrottled", "RequestThrottledException",
		"SlowDown", "ThrottledException", "Throttling", "ThrottlingException",
		"TooManyRequestsException", "TransactionInProgressException":
		return Throttle
	}
	return Fatal
}
