package retryhttp

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/redact"
	"github.com/retryquota/retryquota/retry"
)

// judge turns a failed attempt into an error that a retryer can classify, and says
// whether req can safely be sent again.
func judge(req *http.Request, body *payload, resp *http.Response, connected bool, err error) (failure error, repeatable bool) {
	if resp != nil {
		// The base may be a Transport too, and have spent the retries already.
		if inner := stopAt(resp); inner != nil && inner.Reason != retry.NotReplayable {
			return inner, false
		}
		hint, _ := RetryAfter(resp.Header)
		safe := resp.StatusCode == http.StatusTooManyRequests || idempotent(req)
		return &statusError{resp.StatusCode, hint}, safe && body.rewindable()
	}
	if body.failed() || isInvalidRequest(err) {
		return retry.Mark(err, retry.Fatal), false
	}
	return &transportError{err}, (!connected || idempotent(req)) && (body.rewindable() || body.withdrawUnread())
}

// A statusError is a response that counts as a failure. Its text holds nothing
// that the server or the caller wrote.
type statusError struct {
	code int
	hint time.Duration
}

func (e *statusError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("the server answered %d %s", e.code, http.StatusText(e.code)))
}
func (e *statusError) HTTPStatusCode() int       { return e.code }
func (e *statusError) RetryAfter() time.Duration { return e.hint }

// A transportError is an attempt that got no response. retry.Classify takes it for
// Transient, unless a certificate is bad or a name does not exist.
type transportError struct{ err error }

func (e *transportError) Error() string       { return redact.Error(e.err) }
func (e *transportError) Unwrap() error       { return e.err }
func (*transportError) ConnectionError() bool { return true }

// unsent is the error of a call whose next attempt could not be sent, because of err.
func unsent(err, lastFailure error) error {
	if lastFailure != nil {
		err = &unsentError{err, lastFailure}
	}
	return retry.Mark(err, retry.Fatal)
}

type unsentError struct{ cause, last error }

func (e *unsentError) Error() string {
	return redact.Error(e.last) + "; not retried: " + redact.Error(e.cause)
}
func (e *unsentError) Unwrap() []error { return []error{e.cause, e.last} }

func idempotent(req *http.Request) bool {
	switch req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	for name, values := range req.Header {
		if strings.EqualFold(name, "Idempotency-Key") || strings.EqualFold(name, "X-Idempotency-Key") {
			// In net/http, a key without values vouches for a request and is not sent.
			if len(values) == 0 || values[0] != "" {
				return true
			}
		}
	}
	return false
}

// isInvalidRequest knows net/http's refusals by their text, since they have no type.
func isInvalidRequest(err error) bool {
	text := err.Error()
	for _, refusal := range [...]string{
		"unsupported protocol scheme", "no Host in request URL", "nil Request.Header",
		"net/http: invalid ", "invalid Host header", "control character in Request.URL",
		"ContentLength=", "request body larger than specified content length",
		"invalid request :path", " request header: ", "invalid Trailer key", "request header list larger",
	} {
		if strings.Contains(text, refusal) {
			return true
		}
	}
	return false
}

func isDialError(err error) bool {
	var (
		op  *net.OpError
		dns *net.DNSError
	)
	return errors.As(err, &op) && (op.Op == "dial" || op.Op == "proxyconnect") || errors.As(err, &dns)
}

// A connectionWatch tells what an error cannot: whether a reset or a timeout came
// during the TLS handshake, or after the request was sent.
type connectionWatch struct{ wanted, got atomic.Bool }

func watchConnection(req *http.Request) (*http.Request, *connectionWatch) {
	w := new(connectionWatch)
	return req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GetConn: func(string) { w.wanted.Store(true) },
		GotConn: func(httptrace.GotConnInfo) { w.got.Store(true) },
	})), w
}

func (w *connectionWatch) neverConnected() bool {
	return w != nil && w.wanted.Load() && !w.got.Load()
}
