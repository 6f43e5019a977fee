package classify

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// faultByText reports whether err's text shows a fault that may pass. Many of net/http's errors
// can be recognized only by their text, and so can any error that was wrapped with %v.
//
// An answer that blames the request is not read, since it may quote anything.
func (t *traits) faultByText(err error) bool {
	if t.has4xx() || t.rpc.answer == BlamesRequest {
		return false
	}
	if saysBroken(ask(err.Error)) {
		return true
	}
	cause := t.cause()
	if cause == nil {
		return false
	}
	text := ask(cause.Error) // a wrapper may have left this out of its own text
	if saysBroken(text) {
		return true
	}
	if t.url == nil {
		return false
	}
	// These words are too common to trust, except as the reason why a request got no response.
	return strings.Contains(text, "connection refused") || isProxyFault(text)
}

// saysBroken reports whether text has the words of a connection that failed or broke.
func saysBroken(text string) bool {
	if strings.Contains(text, "stream error: stream ID ") { // an HTTP/2 reset, which passes unless the setup is wrong
		return !strings.Contains(text, "HTTP_1_1_REQUIRED") && !strings.Contains(text, "INADEQUATE_SECURITY")
	}
	if _, complaint, found := strings.Cut(text, "transport connection broken: malformed "); found {
		return cutOff.MatchString(complaint)
	}
	if _, rest, found := strings.Cut(text, "oauth2: cannot fetch token: "); found {
		status, _ := strconv.Atoi(rest[:min(3, len(rest))]) // the token endpoint's
		if OfStatus(status) != Fatal {
			return true
		}
	}
	return slices.ContainsFunc(brokenPhrases[:], func(phrase string) bool { return strings.Contains(text, phrase) })
}

// cutOff matches what net/http calls malformed in a response that ends in the middle of a line.
// Anything else comes from a server that does not speak HTTP/1.
var cutOff = regexp.MustCompile(`^(HTTP response "(H|HT|HTT|HTTP(/[\d.]*)?)?"|HTTP status code "\d{0,2}"|MIME header)`)

// brokenPhrases show a fault that may pass, wherever they stand in an error's text.
var brokenPhrases = [...]string{
	// Package net. Windows translates its messages, but not the names of its system calls.
	"connection reset", "use of closed network connection", ": i/o timeout", "write: broken pipe",
	"connect: connection refused", ": connection timed out", ": no route to host", ": network is unreachable",
	": network is down", ": host is down", ": software caused connection abort",
	"connectex: ", "wsarecv: ", "wsasend: ",

	// HTTP/1. A trailer that is cut off is reported as too long.
	"http: server closed idle connection", "http: CloseIdleConnections called",
	"http: unexpected EOF reading trailer", "http: suspiciously long trailer",
	"net/http: cannot rewind body after connection loss", "net/http: TLS handshake timeout",

	// HTTP/2, in net/http and in golang.org/x/net.
	"http2: client conn", "http2: server sent GOAWAY", "http2: Transport received ",
	"http2: closing connection with ", "http2: no cached connection",
	"connection error: PROTOCOL_ERROR", "connection error: FLOW_CONTROL_ERROR", "connection error: FRAME_SIZE_ERROR",
	"connection error: COMPRESSION_ERROR", "connection error: INTERNAL_ERROR", "connection error: STREAM_CLOSED",

	// go-redis's ErrPoolTimeout, which has no type of its own.
	"redis: connection pool timeout",

	// The replies of a SOCKS proxy.
	"unknown error general SOCKS server failure", "unknown error network unreachable",
	"unknown error host unreachable", "unknown error connection refused", "unknown error TTL expired",
}

// isProxyFault reports whether a proxy answered CONNECT with a status that may pass.
// net/http keeps only the status's text.
func isProxyFault(text string) bool {
	return slices.ContainsFunc(proxyFaults[:], func(status string) bool {
		return len(text) >= len(status) && strings.EqualFold(text[len(text)-len(status):], status)
	})
}

var proxyFaults = [...]string{
	"Request Timeout", "Too Many Requests", "Internal Server Error", "Bad Gateway",
	"Service Unavailable", "Service Temporarily Unavailable", "Gateway Timeout", "Gateway Time-out",
}
