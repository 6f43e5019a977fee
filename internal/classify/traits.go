package classify

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/url"
	"reflect"
	"time"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota"
)

type (
	retryableError      interface{ RetryableError() bool }
	canceledError       interface{ CanceledError() bool }
	connectionError     interface{ ConnectionError() bool }
	temporaryError      interface{ Temporary() bool }
	timeoutError        interface{ Timeout() bool }
	statusError         interface{ HTTPStatusCode() int }
	codedError          interface{ ErrorCode() string }
	hintedError         interface{ RetryAfter() time.Duration }
	refusedError        interface{ RetryRefused() bool }
	smithyResponseError interface{ HTTPResponse() *smithyhttp.Response }
	stopError           interface{ stopped() }
)

// traits is all that a retryer wants to know of an error. A field of an error type
// holds what errors.As would find, but one walk fills them all, without allocating.
type traits struct {
	wantsHint bool // set before the walk; headers are slow to search

	// Only the outermost mark, stop or hint counts.
	mark *marked
	stop error
	hint time.Duration // the longest, if joined errors have one each

	retryable  retryability
	canceled   canceledError
	connection connectionError
	temporary  temporaryError
	timeout    timeoutError
	code       codedError
	api        smithy.APIError
	dns        *net.DNSError
	op         *net.OpError
	url        *url.Error

	status        int   // of HTTP; 0 if there is none
	statusClass   Class // what the status and its headers call for
	rpc, database verdict

	hasReply, hasHeaders bool // of an HTTP response

	visited                   int
	network                   network
	progress, refused, gaveUp bool
}

// retryability is the result of a method RetryableError.
type retryability struct{ said, yes bool }

// covered says what wraps the error being visited.
type covered struct{ byMark, byStop, byProgress, byHint, byConnection bool }

// maxVisits ends the walk of a tree that has a cycle.
const maxVisits = 100_000

// ask calls a method of an error, and returns the zero T if the method panics. Many do so on a nil
// pointer or an empty struct, as a test may make one. Such an error should reach the caller like any
// other that is not known. Only others' code runs under this recover, so it hides no bug of ours.
func ask[T any](method func() T) (result T) {
	defer func() { _ = recover() }()
	return method()
}

// read fills t from err.
func (t *traits) read(err error) {
	t.collect(err, covered{})
}

// collect walks err's tree in the order that errors.As does.
func (t *traits) collect(err error, above covered) {
	for err != nil && t.visited < maxVisits {
		t.visited++
		// One switch rules out many methods for the price of one type assertion.
		switch err.(type) {
		case retryableError, canceledError, connectionError, temporaryError, timeoutError, hintedError, refusedError, stopError:
			above = t.noteType(err, above)
			above = t.noteAdvice(err, above)
			t.noteAnswer(err, above)
		case *smithy.OperationError: // only a wrapper
		case statusError, codedError:
			t.noteAnswer(err, above)
		default:
			if reflect.TypeOf(err) != wrapErrorType { // so is this
				t.noteAnswer(err, above)
				t.notePlain(err, above)
			}
		}
		switch e := err.(type) {
		case interface{ Unwrap() error }:
			err = ask(e.Unwrap)
		case interface{ Unwrap() []error }:
			for _, inner := range ask(e.Unwrap) {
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
	if v := reflect.ValueOf(err); v.Kind() == reflect.Pointer && v.IsNil() {
		return above // it has no fields to read
	}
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
	if e, ok := err.(retryableError); ok && !t.retryable.said {
		t.retryable = retryability{said: true, yes: ask(e.RetryableError)}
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
	if e, ok := err.(refusedError); ok && ask(e.RetryRefused) {
		t.refused = true
	}
	if e, ok := err.(hintedError); ok && !above.byHint {
		t.hint, above.byHint = max(t.hint, ask(e.RetryAfter)), true
	}
	return above
}

// noteAnswer notes what err holds of a service's answer.
func (t *traits) noteAnswer(err error, above covered) {
	if e, ok := err.(codedError); ok && t.code == nil {
		t.code = e
	}
	api, isAPI := err.(smithy.APIError)
	if _, isResponse := err.(smithyResponseError); isAPI || isResponse {
		// The AWS SDK's errors say everything by their methods.
		if t.api == nil {
			t.api = api
		}
		if e, ok := err.(statusError); ok && t.status == 0 {
			t.status = ask(e.HTTPStatusCode)
			t.statusClass = OfStatus(t.status)
		}
		return
	}
	s := shapeOf(err)
	t.gaveUp = t.gaveUp || s.isSDKGiveUp()
	t.noteReply(err, s, above)
	if !t.rpc.known && s.rpcCode != nil {
		t.noteRPC(err, s, above)
	}
	if !t.database.known {
		t.database = ofDriver(err, s)
	}
}

// notePlain notes an error that has none of the methods that a retryer looks for.
func (t *traits) notePlain(err error, above covered) {
	switch e := err.(type) {
	case interface{ As(any) bool }:
		// Multi-error packages show a member only this way.
		var hidden error
		if ask(func() bool { return e.As(&hidden) }) && reflect.TypeOf(hidden) != reflect.TypeOf(err) {
			t.collect(hidden, above)
		}
	default:
		t.network.notePlain(err, above.byConnection)
	}
}

var wrapErrorType = reflect.TypeOf(fmt.Errorf("%w", io.EOF))
