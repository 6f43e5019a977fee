package classify

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/url"
	"reflect"

	"github.com/aws/smithy-go"

	"github.com/retryquota/retryquota"
)

// wrappers says which kinds of error wrap the one that the walk is visiting.
type wrappers struct {
	mark       bool // a mark, or an inner loop's stop
	stop       bool
	progress   bool
	hint       bool // an error with a method RetryAfter
	connection bool // a *url.Error or a *net.OpError
}

// maxVisits ends the walk of a tree that has a cycle.
const maxVisits = 100_000

func (t *traits) hasCycle() bool { return t.visited == maxVisits }

// read fills t from err and all that it wraps.
func (t *traits) read(err error) { t.walk(err, wrappers{}) }

// walk visits err's tree in the order that errors.As does.
func (t *traits) walk(err error, above wrappers) {
	for err != nil && !t.hasCycle() {
		t.visited++
		above = t.visit(err, above)
		switch e := err.(type) {
		case interface{ Unwrap() error }:
			err = ask(e.Unwrap)
		case interface{ Unwrap() []error }:
			for _, inner := range ask(e.Unwrap) {
				t.walk(inner, above)
			}
			return
		default:
			return
		}
	}
}

// fmtWrapper is the type of the errors that fmt.Errorf makes with one %w.
var fmtWrapper = reflect.TypeOf(fmt.Errorf("%w", io.EOF))

// visit notes what err itself says. It returns the wrappers of the errors that err wraps.
func (t *traits) visit(err error, above wrappers) wrappers {
	// Most errors have none of these methods, and one switch rules them all out for the price of
	// one type assertion.
	switch err.(type) {
	case retryableError, canceledError, connectionError, temporaryError, timeoutError, hintedError, refusedError, stopError:
		above = t.noteType(err, above)
		above = t.noteMethods(err, above)
		t.noteAnswer(err, above)
	case *smithy.OperationError:
		// It only wraps.
	case statusError, codedError:
		t.noteAnswer(err, above)
	default:
		if reflect.TypeOf(err) != fmtWrapper {
			t.noteAnswer(err, above)
			t.notePlain(err, above)
		}
	}
	return above
}

// noteType notes an error that is known by its concrete type. A type that is listed here must have
// one of the methods in visit's first case, or it never arrives.
func (t *traits) noteType(err error, above wrappers) wrappers {
	if v := reflect.ValueOf(err); v.Kind() == reflect.Pointer && v.IsNil() {
		return above // it has no fields to read
	}
	switch e := err.(type) {
	case *marked:
		if !above.mark && t.mark == nil {
			t.mark = e
		}
		above.mark = true
	case stopError:
		overruled := above.mark || above.progress
		if !overruled && t.stop == nil {
			t.stop = err
		}
		above.mark, above.stop = true, true
	case *progressed:
		if !above.stop { // beneath a stop, the progress was the inner loop's
			t.progress = true
		}
		above.progress = true
	case *url.Error:
		t.url = cmp.Or(t.url, e)
		above.connection = true
	case *net.OpError:
		t.op = cmp.Or(t.op, e)
		t.network.noteOp(e)
		above.connection = true
	case *net.DNSError:
		t.dns = cmp.Or(t.dns, e)
		if t.dns.IsNotFound {
			t.network.permanent = true
		}
	case retryquota.QuotaExceededError:
		t.gaveUp = true
	}
	return above
}

// noteMethods notes the methods by which err says whether and when to retry it.
func (t *traits) noteMethods(err error, above wrappers) wrappers {
	if e, ok := err.(retryableError); ok && t.retryable == saysNothing {
		t.retryable = saysNo
		if ask(e.RetryableError) {
			t.retryable = saysYes
		}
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
	if e, ok := err.(hintedError); ok && !above.hint {
		t.hint = max(t.hint, ask(e.RetryAfter))
		above.hint = true
	}
	return above
}

// noteAnswer notes what err holds of a service's answer: an HTTP response, or a code.
func (t *traits) noteAnswer(err error, above wrappers) {
	if e, ok := err.(codedError); ok && t.code == nil {
		t.code = e
	}
	if t.noteAWS(err) {
		return
	}
	s := shapeOf(err)
	if s.isSDKGiveUp() {
		t.gaveUp = true
	}
	t.noteResponse(err, s, above)
	if !t.rpc.known && s.rpcCode != nil {
		t.noteRPC(err, s, above)
	}
	if !t.database.known {
		t.database = ofDriver(err, s)
	}
}

// notePlain notes an error that has none of the methods that a retryer looks for.
func (t *traits) notePlain(err error, above wrappers) {
	e, ok := err.(interface{ As(any) bool })
	if !ok {
		t.network.notePlain(err, above.connection)
		return
	}
	// Some multi-error packages show a member only through As.
	var member error
	found := ask(func() bool { return e.As(&member) })
	if found && reflect.TypeOf(member) != reflect.TypeOf(err) {
		t.walk(member, above)
	}
}
