package retry

import (
	"crypto/tls"
	"crypto/x509"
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
)

// traits is all that a retryer wants to know of an error. A field of an error type
// holds what errors.As would find, but one walk fills them all, without allocating.
type traits struct {
	// These count only where no other of their kind wraps them.
	mark *marked
	stop *Error
	hint time.Duration // the longest

	call       *attachedCall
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

	gaveUp, badCertificate, eofInURL bool
}

// covered says what wraps the error being visited.
type covered struct{ byMark, byHint, byURL bool }

// collect walks err's tree in the order that errors.As does.
func (t *traits) collect(err error, above covered) {
	for err != nil {
		above = t.noteType(err, above)
		t.noteMethods(err)
		if e, ok := err.(hintedError); ok && !above.byHint {
			t.hint, above.byHint = max(t.hint, e.RetryAfter()), true
		}
		switch e := err.(type) {
		case interface{ Unwrap() []error }:
			for _, inner := range e.Unwrap() {
				t.collect(inner, above)
			}
			return
		case interface{ Unwrap() error }:
			t.collectHidden(err, above)
			err = e.Unwrap()
		default:
			t.collectHidden(err, above)
			return
		}
	}
}

// collectHidden visits an error that err shows only through an As method, as
// multi-error packages do with their members. The AWS SDK's response errors have
// such a method too, but answer for themselves.
func (t *traits) collectHidden(err error, above covered) {
	e, ok := err.(interface{ As(any) bool })
	if !ok {
		return
	}
	if _, ok := err.(statusError); ok {
		return
	}
	var hidden error
	if e.As(&hidden) && reflect.TypeOf(hidden) != reflect.TypeOf(err) {
		t.collect(hidden, above)
	}
}

func (t *traits) noteType(err error, above covered) covered {
	switch e := err.(type) {
	case *marked:
		if !above.byMark && t.mark == nil {
			t.mark = e
		}
		above.byMark = true
	case *Error:
		if !above.byMark && t.stop == nil {
			t.stop = e
		}
		above.byMark = true
	case *attachedError:
		if t.call == nil {
			t.call = e.call
		}
	case *url.Error:
		if t.url == nil {
			t.url = e
		}
		above.byURL = true
	case *net.OpError:
		if t.op == nil {
			t.op = e
		}
	case *net.DNSError:
		if t.dns == nil {
			t.dns = e
		}
	case *tls.CertificateVerificationError, x509.UnknownAuthorityError, x509.HostnameError, x509.CertificateInvalidError:
		t.badCertificate = true
	case retryquota.QuotaExceededError:
		t.gaveUp = true
	default:
		t.eofInURL = t.eofInURL || above.byURL && (err == io.EOF || err == io.ErrUnexpectedEOF)
		t.gaveUp = t.gaveUp || isSDKGiveUp(err)
	}
	return above
}

func (t *traits) noteMethods(err error) {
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
	if e, ok := err.(statusError); ok && t.status == nil {
		t.status = e
	}
	if e, ok := err.(codedError); ok && t.code == nil {
		t.code = e
	}
	if e, ok := err.(smithy.APIError); ok && t.api == nil {
		t.api = e
	}
}

// isSDKGiveUp knows the AWS SDK's errors by name: they have no method to tell them
// by, and this module does not import the SDK.
func isSDKGiveUp(err error) bool {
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
