package classify

import (
	"net/http"
	"strings"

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

// OfResponse is OfStatus for a 4xx or 5xx whose headers are known. The headers can make a
// Fatal status retryable, but not the reverse.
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
	return strings.EqualFold(firstValue(h, "X-Should-Retry"), answer) || strings.EqualFold(firstValue(h, "Stripe-Should-Retry"), answer)
}

// firstValue is h.Get for a name that is already in canonical form. It saves the check of that.
func firstValue(h http.Header, name string) string {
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

// NoteStop records in resp that retryhttp has stopped at it. Any error that keeps resp's headers is
// then Fatal, so that an outer loop does not retry it again.
func NoteStop(resp *http.Response) {
	h := resp.Header.Clone() // the transport that made it may share it between responses
	if h == nil {
		h = http.Header{}
	}
	h[stoppedKey] = nil
	resp.Header = h
}
