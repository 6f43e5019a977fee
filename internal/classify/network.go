package classify

import (
	"crypto/tls"
	"crypto/x509"
	"database/sql/driver"
	"io"
	"net"
	"net/http"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// network is what the types in an error's tree say of the connection.
type network struct {
	broke    bool // the connection failed in a way that may pass
	hopeless bool // another connection would fail in the same way
}

// noteOp reads a failed operation of package net or crypto/tls.
func (n *network) noteOp(e *net.OpError) {
	switch e.Err.(type) {
	case *net.AddrError, *net.ParseError, net.InvalidAddrError, net.UnknownNetworkError: // such as an invalid port
		n.hopeless = true
	}
	switch e.Op {
	case "remote error", "local error":
		if isPassingAlert(e.Err) {
			n.broke = true
		} else {
			n.hopeless = true
		}
	case "read", "write", "readfrom", "writeto", "writev", "wsasend":
		// Each system has its own error numbers for a broken stream, and these operations seldom fail
		// for another reason. UDP is left out, since a datagram can be too large.
		switch e.Err.(type) {
		case *os.SyscallError, syscall.Errno:
			n.broke = n.broke || !strings.HasPrefix(e.Net, "udp")
		}
	}
}

// isPassingAlert reports whether a TLS alert is a temporary fault, and not a mismatch in how the
// two sides are set up. crypto/tls does not export the type, which holds the number from RFC
// 8446.
func isPassingAlert(alert error) bool {
	const badRecordMAC, internalError, userCanceled = 20, 80, 90
	v := reflect.ValueOf(alert)
	return v.CanUint() && (v.Uint() == badRecordMAC || v.Uint() == internalError || v.Uint() == userCanceled)
}

// notePlain reads an error that has none of the methods that a retryer looks for. onConnection
// says that a *url.Error or a *net.OpError wraps it: anywhere else, an EOF is just the end of
// the data.
func (n *network) notePlain(err error, onConnection bool) {
	switch err.(type) {
	case *tls.CertificateVerificationError, x509.UnknownAuthorityError, x509.HostnameError,
		x509.CertificateInvalidError, tls.RecordHeaderError:
		n.hopeless = true
	}
	switch err {
	case http.ErrSchemeMismatch:
		n.hopeless = true
	case io.ErrUnexpectedEOF, driver.ErrBadConn:
		n.broke = true
	case io.EOF, io.ErrClosedPipe:
		n.broke = n.broke || onConnection
	}
}

// faultByType reports whether the types and methods in the tree show a fault that may pass.
func (t *traits) faultByType() bool {
	switch {
	case t.network.broke, t.dns != nil && t.dns.Temporary(), t.connection != nil && ask(t.connection.ConnectionError):
		return true
	case t.url == nil && t.op == nil:
		return t.temporary != nil && ask(t.temporary.Temporary) || t.timeout != nil && ask(t.timeout.Timeout)
	case t.url == nil && (strings.EqualFold(t.op.Op, "dial") || ask(t.op.Temporary)):
		return true
	}
	// The two wrappers have Timeout and Temporary methods, which must not hide their cause's.
	var inner traits
	inner.collect(t.cause(), covered{})
	return inner.faultByType()
}

// cause returns what the tree's *url.Error wraps, or else its *net.OpError, or else nil.
func (t *traits) cause() error {
	switch {
	case t.url != nil:
		return t.url.Err
	case t.op != nil:
		return t.op.Err
	}
	return nil
}

// faultByText reports whether err's text shows a fault that may pass. Many of net/http's errors
// can be recognized only by their text, and so can any error that was wrapped with %v.
//
// An answer that blames the request is not read, since it may quote anything.
func (t *traits) faultByText(err error) bool {
	if t.status/100 == 4 || t.rpc.answer == BlamesRequest {
		return false
	}
	broke := saysBroken(ask(err.Error))
	if cause := t.cause(); cause != nil && !broke {
		text := ask(cause.Error) // which a wrapper may have left out of its own
		broke = saysBroken(text) || t.url != nil && (strings.Contains(text, "connection refused") || isProxyFault(text))
	}
	return broke
}

func saysBroken(text string) bool {
	if strings.Contains(text, "stream error: stream ID ") { // HTTP/2
		return !strings.Contains(text, "HTTP_1_1_REQUIRED") && !strings.Contains(text, "INADEQUATE_SECURITY")
	}
	if _, complaint, found := strings.Cut(text, "transport connection broken: malformed "); found {
		return cutOff.MatchString(complaint)
	}
	if _, rest, found := strings.Cut(text, "oauth2: cannot fetch token: "); found {
		if status, _ := strconv.Atoi(rest[:min(3, len(rest))]); OfStatus(status) != Fatal {
			return true
		}
	}
	return slices.ContainsFunc(brokenPhrases[:], func(phrase string) bool { return strings.Contains(text, phrase) })
}

// cutOff matches what net/http calls malformed in a response that ends in the middle of a line.
// Anything else comes from a server that does not speak HTTP/1.
var cutOff = regexp.MustCompile(`^(HTTP response "(H|HT|HTT|HTTP(/[\d.]*)?)?"|HTTP status code "\d{0,2}"|MIME header)`)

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
