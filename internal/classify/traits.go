package classify

import (
	"net"
	"net/url"
	"time"

	"github.com/aws/smithy-go"
)

// These are the methods by which an error can describe itself.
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
	stopError       interface{ stopped() }
)

// traits is all that a retryer wants to know of an error's tree. One walk fills in every field,
// without allocating. A call of errors.As for each would walk the tree many times.
type traits struct {
	wantsHint bool // set before the walk; headers are slow to search for a wait

	// What this library's wrappers say. Only the outermost mark, stop or hint counts.
	mark     *marked
	stop     error         // an inner loop's *retry.Error
	hint     time.Duration // the longest, if joined errors have one each
	progress bool

	retryable retryability
	refused   bool // the server said not to retry
	gaveUp    bool // a layer beneath has dealt with retries already

	// Each of these is the first error of its type in the tree, as errors.As would find it.
	canceled   canceledError
	connection connectionError
	temporary  temporaryError
	timeout    timeoutError
	code       codedError
	api        smithy.APIError
	dns        *net.DNSError
	op         *net.OpError
	url        *url.Error

	// The dependency's HTTP response.
	status      int   // 0 if there is none
	statusClass Class // what the status, the headers and the client's own fields call for
	hasResponse bool  // some error was made of a response, perhaps another server's
	hasHeaders  bool  // and it has kept the headers

	rpc, database verdict
	network       networkFault

	visited int // how many errors the walk has seen
}

// A retryability is what the first method RetryableError in the tree says.
type retryability int8

const (
	saysNothing retryability = iota // no error has that method
	saysYes
	saysNo
)

// Each of these calls the first method of its name in the tree, and is false if there is none.

func (t *traits) saysCanceled() bool  { return t.canceled != nil && ask(t.canceled.CanceledError) }
func (t *traits) saysTemporary() bool { return t.temporary != nil && ask(t.temporary.Temporary) }
func (t *traits) saysTimeout() bool   { return t.timeout != nil && ask(t.timeout.Timeout) }
func (t *traits) saysConnectionFailed() bool {
	return t.connection != nil && ask(t.connection.ConnectionError)
}

// ask calls a method of an error, and returns the zero T if the method panics. Many do so on a nil
// pointer or an empty struct, as a test may make one. Such an error should reach the caller like any
// other that is not known. Only the error's own method runs under this recover, so a bug in this
// package still panics.
func ask[T any](method func() T) (result T) {
	defer func() { _ = recover() }()
	return method()
}
