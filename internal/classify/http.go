package classify

import (
	"cmp"
	"net/http"
	"strings"
	"time"

	"github.com/retryquota/retryquota/internal/retryafter"
)

// OfStatus returns the class of an HTTP status.
func OfStatus(status int) Class {
	switch status {
	case http.StatusTooManyRequests:
		return Throttle
	case http.StatusRequestTimeout, http.StatusInternalServerError,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout,
		520, 521, 522, 523, 524, // Cloudflare had no answer from the origin
		529: // overloaded
		return Transient
	}
	return Fatal
}

// OfResponse is OfStatus for a 4xx or 5xx whose headers are known. They can make more retryable.
func OfResponse(status int, h http.Header) Class {
	switch class := OfStatus(status); {
	case class != Fatal:
		return class
	case status == http.StatusForbidden && retryafter.Named(h):
		return Throttle
	case ShouldRetrySays(h, "true"):
		return Transient
	}
	return Fatal
}

// ShouldRetrySays reports whether X-Should-Retry or Stripe-Should-Retry is answer.
func ShouldRetrySays(h http.Header, answer string) bool {
	return strings.EqualFold(first(h, "X-Should-Retry"), answer) || strings.EqualFold(first(h, "Stripe-Should-Retry"), answer)
}

// first is h.Get for a name in canonical form, which it need not check.
func first(h http.Header, name string) string {
	if values := h[name]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// stoppedKey is in the header of a response at which retryhttp stopped. Some clients' errors keep
// nothing else of a response. Its value is nil, so net/http never sends it, and no server can forge it.
const stoppedKey = "Retryquota-Stopped"

// hasStop reports whether h is the header of a response that [NoteStop] was given.
func hasStop(h http.Header) bool {
	values, ok := h[stoppedKey]
	return ok && values == nil
}

// NoteStop makes Fatal the errors that any client makes of resp.
func NoteStop(resp *http.Response) {
	h := resp.Header.Clone() // the transport that made it may share it between responses
	if h == nil {
		h = http.Header{}
	}
	h[stoppedKey] = nil
	resp.Header = h
}

// A reply is what an error holds of an HTTP response.
type reply struct {
	status   int  // 0 if there is none
	declared bool // by the method HTTPStatusCode, which is taken at its word
	header   http.Header
	class    Class
	wait     time.Duration // from one of the error's own fields
	retried  bool          // the client's own loop has had its turn
}

// replyIn reads err, whose type has shape s.
func replyIn(err error, s *shape) (r reply) {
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
		r.status, r.header = cmp.Or(r.status, resp.StatusCode), resp.Header
		if resp.Request != nil { // the SDKs of OpenAI and Anthropic count their retries
			r.retried = cmp.Or(first(resp.Request.Header, "X-Stainless-Retry-Count"), "0") != "0"
		}
	}
	if !r.declared && (r.status < 400 || r.status > 599) { // no status at all, or the success before a failed read
		return reply{}
	}
	r.class = OfResponse(r.status, r.header)
	if s.vendor != nil {
		r = s.vendor(err, r)
	}
	if r.status == http.StatusForbidden && r.wait > 0 {
		r.class = Throttle
	}
	return r
}

// noteReply notes the HTTP response that err holds, if any.
func (t *traits) noteReply(err error, s *shape, above covered) {
	r := replyIn(err, s)
	if r.status == 0 {
		return
	}
	class := r.class
	t.noteHeaders(r, class, above)

	if above.byConnection && !r.declared {
		// The request got no response, so this is another server's, such as a token endpoint's.
		t.network.broke = t.network.broke || class != Fatal
		t.network.hopeless = t.network.hopeless || class == Fatal
	} else if t.status == 0 || t.status == r.status { // a wrapper may repeat the status without its headers
		t.status, t.statusClass = r.status, max(t.statusClass, class)
	}
}

// noteHeaders notes the wait of a reply of the given class, and whether the reply is final: a layer
// beneath has dealt with retries, or the server said not to retry.
func (t *traits) noteHeaders(r reply, class Class, above covered) {
	t.hasReply, t.hasHeaders = true, t.hasHeaders || len(r.header) > 0
	if class != Fatal && (r.retried || hasStop(r.header) || ShouldRetrySays(r.header, "false")) {
		t.gaveUp = true
	}
	if t.wantsHint && !above.byHint {
		if wait, named := retryafter.Read(r.header); named {
			r.wait = wait
		}
		t.hint = max(t.hint, r.wait)
	}
}
