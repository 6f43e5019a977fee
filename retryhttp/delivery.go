package retryhttp

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
)

// idempotent reports whether req's method or headers say that it is safe to repeat.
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

// A delivery follows one attempt at a request that is not idempotent. It tells what an
// error cannot, such as whether a reset came during the TLS handshake or after the request.
type delivery struct {
	// direct says that the base is net/http's own. *http.Transport asks for a second connection only
	// if the first carried nothing. Another base may be following a redirect.
	direct bool

	connecting   atomic.Bool // the latest connection that was asked for has not been given
	connected    atomic.Bool // at least one connection has been given
	wroteHeaders atomic.Bool
	answered     atomic.Bool // a response has begun to arrive
}

// followDelivery returns a delivery, and the context through which it follows a request.
func followDelivery(ctx context.Context, direct bool) (context.Context, *delivery) {
	d := &delivery{direct: direct}
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) { d.connecting.Store(true) },
		GotConn: func(httptrace.GotConnInfo) {
			d.connecting.Store(false)
			d.connected.Store(true)
		},
		WroteHeaders:         func() { d.wroteHeaders.Store(true) },
		GotFirstResponseByte: func() { d.answered.Store(true) },
	}), d
}

// unprocessed matches the HTTP/2 errors of a stream that was never opened, or that the
// server says it did not process (RFC 9113, section 8.7). They have no exported types.
var unprocessed = regexp.MustCompile(`stream error: stream ID \d+; REFUSED_STREAM|http2: Transport received (Server's graceful shutdown )?GOAWAY|http2: client conn (not usable|could not be established)`)

// neverArrived reports whether req, which failed with err, provably did not reach the server.
func (d *delivery) neverArrived(req *http.Request, err error) bool {
	switch {
	case d.answered.Load():
		return false
	case d.connecting.Load():
		// The attempt ended while it waited for a connection. If it had another before, only net/http's
		// own transport is known not to have delivered the request on that one.
		return d.direct || !d.connected.Load()
	case namesAnotherURL(err, req.URL):
		return false
	}
	// A base need not report its connections, so the error has to tell.
	if unprocessed.MatchString(err.Error()) {
		return true
	}
	return !d.connected.Load() && isConnectError(err)
}

// namesAnotherURL reports whether err comes from an http.Client that was redirected away from u.
func namesAnotherURL(err error, u *url.URL) bool {
	var failed *url.Error
	if !errors.As(err, &failed) {
		return false
	}
	other, err := url.Parse(failed.URL)
	if err != nil {
		return true
	}
	sameOrigin := other.Scheme == u.Scheme && other.Host == u.Host
	return !sameOrigin || other.RequestURI() != u.RequestURI()
}

// isConnectError reports whether err comes from a step before the request is sent.
func isConnectError(err error) bool {
	var op *net.OpError
	if errors.As(err, &op) {
		switch op.Op {
		case "dial", "proxyconnect", "socks connect":
			return true
		}
	}
	if errors.As(err, new(*net.DNSError)) {
		return true
	}
	text := err.Error()
	hadNoToken := strings.HasPrefix(text, "oauth2: ") // from golang.org/x/oauth2
	return hadNoToken || strings.Contains(text, "net/http: TLS handshake timeout")
}

// redirected reports whether the base got resp by following a redirect, in which case the
// server may have acted on req whatever resp says.
func redirected(req *http.Request, resp *http.Response) bool {
	return resp.Request.Response != nil && resp.Request.Response != req.Response
}
