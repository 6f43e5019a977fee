package classify

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/url"
	"reflect"
	"strings"
	"time"

	"github.com/aws/smithy-go"

	"github.com/retryquota/retryquota"
)

type (
	retryableError  interface{ RetryableError() bool }
	canceledError   interface{ CanceledError() bool }
	connectionError interface{ ConnectionError() bool }
	temporaryError  interface{ Temporary() bool }
	timeoutError    interface{ Timeout() bool }
	statusError     interface{ HTTPStatusCode() int }
	codedError      interface{ ErrorCode() string }
	hintedError     interface{ RetryAfter() time.Duration }
	refusedError    interface{ RetryRefused() bool }
	sqlStateError   interface{ SQLState() string }
	stopError       interface{ stopped() }
)

// traits is all that a retryer wants to know of an error. A field of an error type
// holds what errors.As would find, but one walk fills them all, without allocating.
type traits struct {
	// Only the outermost mark, stop or hint counts.
	mark *marked
	stop error
	hint time.Duration // the longest, if joined errors have one each

	sql        sqlStateError
	retryable  retryableError
	canceled   canceledError
	connection connectionError
	temporary  temporaryError
	timeout    timeoutError
	status     statusError
	code       codedError
	api        smithy.APIError
	dns        *net.DNSError
	op         *net.OpError
	url        *url.Error

	network                   network
	progress, refused, gaveUp bool
}

// covered says what wraps the error being visited.
type covered struct{ byMark, byStop, byProgress, byHint, byConnection bool }

// collect walks err's tree in the order that errors.As does.
func (t *traits) collect(err error, above covered) {
	for err != nil {
		// One switch rules out many methods for the price of one type assertion.
		switch err.(type) {
		case retryableError, canceledError, connectionError, temporaryError, timeoutError, hintedError, refusedError, stopError:
			above = t.noteType(err, above)
			above = t.noteAdvice(err, above)
			t.noteAnswer(err)
		case statusError, codedError, sqlStateError:
			t.noteAnswer(err)
		default:
			t.notePlain(err, above)
		}
		switch e := err.(type) {
		case interface{ Unwrap() error }:
			err = e.Unwrap()
		case interface{ Unwrap() []error }:
			for _, inner := range e.Unwrap() {
				t.collect(inner, above)
			}
			return
		default:
			return
		}
	}
}

// noteType notes an error that is known by its concrete type. Each of these types has one of the
// methods that noteAdvice reads, so collect skips other errors.
func (t *traits) noteType(err error, above covered) covered {
	switch e := err.(type) {
	case *marked:
		if !above.byMark && t.mark == nil {
			t.mark = e
		}
		above.byMark = true
	case stopError:
		if !above.byMark && !above.byProgress && t.stop == nil {
			t.stop = err
		}
		above.byMark, above.byStop = true, true
	case *progressed:
		t.progress, above.byProgress = t.progress || !above.byStop, true
	case *url.Error:
		t.url, above.byConnection = cmp.Or(t.url, e), true
	case *net.OpError:
		t.op, above.byConnection = cmp.Or(t.op, e), true
		t.network.noteOp(e)
	case *net.DNSError:
		t.dns = cmp.Or(t.dns, e)
		t.network.hopeless = t.network.hopeless || t.dns.IsNotFound
	case retryquota.QuotaExceededError:
		t.gaveUp = true
	}
	return above
}

// noteAdvice notes what err says about retrying it.
func (t *traits) noteAdvice(err error, above covered) covered {
	if e, ok := err.(retryableError); ok && t.retryable == nil {
		t.retryable = e
	}
	if e, ok := err.(canceledError); ok && t.canceled == nil {
		t.canceled = e
	}
	if e, ok := err.(connectionError); ok && t.connection == nil {
		t.connection = e
	}
	if e, ok := err.(temporaryError); ok && t.temporary == nil {
		t.temporary = e
	}
	if e, ok := err.(timeoutError); ok && t.timeout == nil {
		t.timeout = e
	}
	if e, ok := err.(refusedError); ok && e.RetryRefused() {
		t.refused = true
	}
	if e, ok := err.(hintedError); ok && !above.byHint {
		t.hint, above.byHint = max(t.hint, e.RetryAfter()), true
	}
	return above
}

// noteAnswer notes what err holds of a service's answer.
func (t *traits) noteAnswer(err error) {
	if e, ok := err.(statusError); ok && t.status == nil {
		t.status = e
	}
	if e, ok := err.(sqlStateError); ok && t.sql == nil {
		t.sql = e
	}
	if e, ok := err.(codedError); ok {
		if t.code == nil {
			t.code = e
		}
		if e, ok := err.(smithy.APIError); ok && t.api == nil {
			t.api = e
		}
	}
}

// notePlain notes an error that has none of the methods that a retryer looks for.
func (t *traits) notePlain(err error, above covered) {
	if reflect.TypeOf(err) == wrapErrorType { // the usual wrapper; type names are slow to look up
		return
	}
	switch e := err.(type) {
	case interface{ As(any) bool }:
		// Multi-error packages show a member only this way.
		var hidden error
		if e.As(&hidden) && reflect.TypeOf(hidden) != reflect.TypeOf(err) {
			t.collect(hidden, above)
		}
	default:
		t.network.notePlain(err, above.byConnection)
		t.gaveUp = t.gaveUp || IsSDKGiveUp(err)
	}
}

var wrapErrorType = reflect.TypeOf(fmt.Errorf("%w", io.EOF))

// IsSDKGiveUp knows the AWS SDK's errors by name: they have no distinctive method, and this
// module does not import the SDK.
func IsSDKGiveUp(err error) bool {
	t := reflect.TypeOf(err)
	switch t.String() {
	case "*retry.MaxAttemptsError":
		t = t.Elem()
	case "ratelimit.QuotaExceededError":
	default:
		return false
	}
	return strings.HasPrefix(t.PkgPath(), "github.com/aws/aws-sdk-go-v2/aws/")
}
