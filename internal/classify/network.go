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
	"strings"
	"syscall"
)

// A networkFault is what the types in an error's tree say of the connection. Both fields may be set,
// by different errors. permanent then wins.
type networkFault struct {
	transient bool // the connection failed in a way that may pass
	permanent bool // another connection would fail in the same way
}

// noteOp reads a failed operation of package net or crypto/tls.
func (n *networkFault) noteOp(e *net.OpError) {
	switch e.Err.(type) {
	case *net.AddrError, *net.ParseError, net.InvalidAddrError, net.UnknownNetworkError: // such as an invalid port
		n.permanent = true
	}
	switch e.Op {
	case "remote error", "local error": // a TLS alert
		if isTransientAlert(e.Err) {
			n.transient = true
		} else {
			n.permanent = true
		}
	case "read", "write", "readfrom", "writeto", "writev", "wsasend":
		// Each system has its own error numbers for a broken stream, and these operations seldom fail
		// for another reason. UDP is left out, since a datagram can be too large.
		switch e.Err.(type) {
		case *os.SyscallError, syscall.Errno:
			if !strings.HasPrefix(e.Net, "udp") {
				n.transient = true
			}
		}
	}
}

// isTransientAlert reports whether a TLS alert is a temporary fault, and not a mismatch in how the
// two sides are set up. crypto/tls does not export the type, which holds the number from RFC
// 8446.
func isTransientAlert(alert error) bool {
	const badRecordMAC, internalError, userCanceled = 20, 80, 90
	v := reflect.ValueOf(alert)
	if !v.CanUint() {
		return false
	}
	switch v.Uint() {
	case badRecordMAC, internalError, userCanceled:
		return true
	}
	return false
}

// notePlain reads an error that has none of the methods that a retryer looks for. onConnection
// says that a *url.Error or a *net.OpError wraps it: anywhere else, an EOF is just the end of
// the data.
func (n *networkFault) notePlain(err error, onConnection bool) {
	switch err.(type) {
	case *tls.CertificateVerificationError, x509.UnknownAuthorityError, x509.HostnameError,
		x509.CertificateInvalidError, tls.RecordHeaderError:
		n.permanent = true
	}
	switch err {
	case http.ErrSchemeMismatch:
		n.permanent = true
	case io.ErrUnexpectedEOF, driver.ErrBadConn:
		n.transient = true
	case io.EOF, io.ErrClosedPipe:
		if onConnection {
			n.transient = true
		}
	}
}

// faultByType reports whether the types and methods in the tree show a fault that may pass.
func (t *traits) faultByType() bool {
	switch {
	case t.network.transient, t.saysConnectionFailed():
		return true
	case t.dns != nil && t.dns.Temporary():
		return true
	case t.url == nil && t.op == nil:
		return t.saysTemporary() || t.saysTimeout()
	case t.url == nil && isTransientOp(t.op):
		return true
	}
	// A *url.Error and a *net.OpError have methods Timeout and Temporary of their own, which look only one
	// level down. They would hide a timeout that is wrapped more deeply, so the cause is read by itself.
	var cause traits
	cause.read(t.cause())
	return cause.faultByType()
}

func isTransientOp(op *net.OpError) bool {
	return strings.EqualFold(op.Op, "dial") || ask(op.Temporary)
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
