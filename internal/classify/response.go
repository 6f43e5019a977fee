package classify

import (
	"cmp"
	"net/http"
	"time"

	"github.com/retryquota/retryquota/internal/retryafter"
)

// A response is what a client's error holds of an HTTP response.
type response struct {
	status int // 0 if there is no response
	header http.Header
	class  Class
	wait   time.Duration // from one of the error's own fields; a wait in the headers overrules it

	// declared says that the status is from the method HTTPStatusCode, which errors have in order to
	// be classed. It is taken at its word, while a status that is found by its shape is checked.
	declared bool

	// retried says that the client's own loop has retried the request already.
	retried bool
}

// responseIn reads err, whose type has shape s.
func responseIn(err error, s *shape) response {
	var r response
	switch e := err.(type) {
	case statusError:
		r.status, r.declared = ask(e.HTTPStatusCode), true
	case interface{ StatusCode() int }:
		r.status = ask(e.StatusCode)
	case interface{ HTTPCode() int }:
		r.status = ask(e.HTTPCode)
	default:
		r.status = intOf(s.status, err)
	}
	r.header = valueOf[http.Header](s.header, err)
	if resp := valueOf[*http.Response](s.response, err); resp != nil { //nolint:bodyclose // it belongs to the error
		r.status = cmp.Or(r.status, resp.StatusCode)
		r.header = resp.Header
		r.retried = isStainlessRetry(resp.Request)
	}

	// Any other number is no status at all, or that of a success whose body could not be read.
	isFailure := 400 <= r.status && r.status <= 599
	if !isFailure && !r.declared {
		return response{}
	}
	r.class = OfResponse(r.status, r.header)
	if s.vendorRule != nil {
		r = s.vendorRule(err, r)
	}
	if r.status == http.StatusForbidden && r.wait > 0 {
		r.class = Throttle
	}
	return r
}

// isStainlessRetry reports whether req is a retry by an SDK that Stainless has generated, as those of
// OpenAI and Anthropic are. They count their retries in a header.
func isStainlessRetry(req *http.Request) bool {
	if req == nil {
		return false
	}
	count := firstValue(req.Header, "X-Stainless-Retry-Count")
	return count != "" && count != "0"
}

// isFinal reports whether a layer beneath has dealt with retries, or the server said not to retry.
func (r *response) isFinal() bool {
	if r.retried || hasStop(r.header) {
		return true
	}
	return ShouldRetrySays(r.header, "false")
}

// noteResponse notes the HTTP response that err holds, if any.
func (t *traits) noteResponse(err error, s *shape, above wrappers) {
	r := responseIn(err, s)
	if r.status == 0 {
		return
	}
	t.noteHeaders(r, above)

	// Inside a *url.Error, the request itself got no response. This one is then another server's,
	// such as a token endpoint's, and counts as a failure to connect.
	fromAnotherServer := above.connection && !r.declared
	switch {
	case fromAnotherServer && r.class == Fatal:
		t.network.permanent = true
	case fromAnotherServer:
		t.network.transient = true
	case t.status == 0, t.status == r.status: // a wrapper may have repeated the status without its headers
		t.status = r.status
		t.statusClass = max(t.statusClass, r.class)
	}
}

// noteHeaders notes the wait that r asks for, and whether r is final although its class is retryable.
func (t *traits) noteHeaders(r response, above wrappers) {
	t.hasResponse = true
	if len(r.header) > 0 {
		t.hasHeaders = true
	}
	if r.class != Fatal && r.isFinal() {
		t.gaveUp = true
	}
	if t.wantsHint && !above.hint {
		if wait, named := retryafter.Read(r.header); named {
			r.wait = wait
		}
		t.hint = max(t.hint, r.wait)
	}
}
