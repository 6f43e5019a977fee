package retry

import (
	"net/http"
	"strings"
	"time"

	"github.com/aws/smithy-go"
)

// Classify gives the AWS SDK's answer for err, reading its whole tree.
//
//   - [Throttle]: the SDK's throttle error codes, and a 429 that the service did
//     not model.
//   - [Transient]: statuses 500, 502, 503 and 504, the SDK's other retryable
//     codes, connection errors and timeouts.
//   - [Fatal]: anything else, a name that does not exist, and nil.
//
// The methods RetryableError, CanceledError and ConnectionError have their SDK
// meanings, and the outermost [Mark], [After] or [*Error] overrules everything.
//
// It departs from the SDK three times. A certificate that fails verification is
// Fatal. An EOF inside a *url.Error is Transient. The SDK's own errors for giving
// up (attempts spent, quota exceeded) are Fatal, so that loops do not multiply.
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

	status   int    // of HTTP; 0 if there is none
	sqlState string // "" if there is none

	stop     *Error // an inner loop's stop, unless a mark or Progress wraps it
	gaveUp   bool   // an inner loop gave up: ours, the AWS SDK's, or a quota
	marked   bool   // Mark or After fixed the class
	progress bool
	refused  bool // the server said not to retry
	rejected bool // the class says that the server did not act
}

// examine reads err.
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
	}
	class := t.serviceClass()
	var retry bool
	switch {
	case t.retryable != nil:
		retry = t.retryable.RetryableError()
	case t.badCertificate:
	case t.dns != nil && t.dns.IsNotFound:
	default:
		// The network comes last because it needs err's text, which is slow to make.
		retry = class != Fatal || t.networkFault(err)
	}
	if !retry {
		return Fatal
	}
	return max(class, Transient)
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

// networkFault reports whether err is a fault of the network that may pass.
func (t *traits) networkFault(err error) bool {
	if t.eofInURL || t.dns != nil && t.dns.Temporary() || t.connection != nil && t.connection.ConnectionError() {
		return true
	}
	// Only the text tells these on every platform, and after a wrap by %v.
	if text := err.Error(); strings.Contains(text, "connection reset") || strings.Contains(text, "use of closed network connection") {
		return true
	}
	// These two have Timeout and Temporary methods of their own, which must not
	// hide those of their causes.
	var cause error
	switch {
	case t.url != nil:
		if strings.Contains(t.url.Error(), "connection refused") {
			return true
		}
		cause = t.url.Err
	case t.op != nil:
		if strings.EqualFold(t.op.Op, "dial") || t.op.Temporary() {
			return true
		}
		cause = t.op.Err
	default:
		return t.temporary != nil && t.temporary.Temporary() || t.timeout != nil && t.timeout.Timeout()
	}
	var inner traits
	inner.collect(cause, covered{})
	return cause != nil && inner.networkFault(cause)
}
