package classify

import (
	"cmp"
	"net/http"
	"strconv"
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
// nothing else of a response. As with http.TrailerPrefix, the colon makes it no header's name: no
// server can send it, and net/http does not pass it on.
const stoppedKey = "Retryquota:Stopped"

// NoteStop makes Fatal the errors that any client makes of resp.
func NoteStop(resp *http.Response) {
	h := resp.Header.Clone() // the transport that made it may share it between responses
	if h == nil {
		h = http.Header{}
	}
	h[stoppedKey] = []string{"true"}
	resp.Header = h
}

// A reply is what an error holds of an HTTP response.
type reply struct {
	status        int
	header        http.Header
	requestHeader http.Header
}

// replyIn reads err, whose type has shape s. The status is 0 if err has none.
func replyIn(err error, s *shape) (r reply) {
	switch e := err.(type) {
	case interface{ StatusCode() int }:
		r.status = e.StatusCode()
	case interface{ HTTPCode() int }:
		r.status = e.HTTPCode()
	default:
		r.status = intOf(s.status, err)
	}
	if resp := valueOf[*http.Response](s.response, err); resp != nil { //nolint:bodyclose // it belongs to the error
		r.status, r.header = cmp.Or(r.status, resp.StatusCode), resp.Header
		if resp.Request != nil {
			r.requestHeader = resp.Request.Header
		}
	} else {
		r.header = valueOf[http.Header](s.header, err)
	}
	if r.status < 400 || r.status > 599 { // no status at all, or the success before a failed read
		r.status = 0
	}
	return r
}

// isFinal reports whether the server said not to retry, or a layer beneath has dealt with retries:
// retryhttp, or the SDK of OpenAI or Anthropic.
func (r reply) isFinal() bool {
	if count := first(r.requestHeader, "X-Stainless-Retry-Count"); count != "" {
		if retries, _ := strconv.Atoi(count); retries > 0 {
			return true
		}
	}
	return r.header[stoppedKey] != nil || ShouldRetrySays(r.header, "false")
}

// waitIn returns the wait in one of err's own fields, or 0.
func waitIn(err error, s *shape) time.Duration {
	if s.wait == nil {
		return 0
	}
	if wait := valueOf[*time.Duration](s.wait, err); wait != nil {
		return *wait
	}
	if reset := valueOf[time.Time](s.wait, err); !reset.IsZero() {
		return time.Until(reset)
	}
	return time.Duration(intOf(s.wait, err)) * time.Second
}

// noteReply notes the HTTP response that err holds, if any.
func (t *traits) noteReply(err error, s *shape, above covered) {
	r := replyIn(err, s)
	e, declared := err.(statusError)
	if declared {
		r.status = e.HTTPStatusCode()
	}
	if r.status == 0 {
		return
	}
	class, wait := OfResponse(r.status, r.header), waitIn(err, s)
	if r.status == http.StatusForbidden && wait > 0 {
		class = Throttle
	}
	t.noteHeaders(r, class, wait, above)

	if above.byConnection && !declared {
		// The request got no response, so this is another server's, such as a token endpoint's.
		t.network.broke = t.network.broke || class != Fatal
		t.network.hopeless = t.network.hopeless || class == Fatal
	} else if t.status == 0 || t.status == r.status { // a wrapper may repeat the status without its headers
		t.status, t.statusClass = r.status, max(t.statusClass, class)
	}
}

// noteHeaders notes what goes with an answer of the given class: whether it is final, and its wait,
// which is otherWait if the headers name none.
func (t *traits) noteHeaders(r reply, class Class, otherWait time.Duration, above covered) {
	t.gaveUp = t.gaveUp || class != Fatal && r.isFinal()
	if !t.wantsHint || above.byHint {
		return
	}
	wait, named := retryafter.Read(r.header)
	if !named {
		wait = otherWait
	}
	t.hint = max(t.hint, wait)
}
