package conns

import (
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxFailures in a row retire a connection.
	maxFailures = 2

	// minSilence is how long a connection must have answered nothing before a timeout retires it.
	// Even a busy connection may answer nothing during one very short attempt.
	minSilence = 100 * time.Millisecond

	// smallBody fits in the smallest record of crypto/tls, so it takes at most one write after the
	// headers. That write succeeds even if the server has answered and closed, but a second may not.
	smallBody = 1 << 10

	// net/http does not say when a connection is closed. So all are forgotten when
	// there are maxConns of them, or when nothing has failed for forgetAfter.
	maxConns    = 512
	forgetAfter = time.Minute
)

// A Tracker follows the connections to one dependency, and decides when to retire one. It is safe
// for concurrent use, and the zero value is ready.
//
// To learn a request's connection takes a trace, which is costly. So a Tracker traces requests only
// after an attempt has failed. Until then it takes no lock and allocates nothing.
type Tracker struct {
	tracing atomic.Bool  // an attempt has failed lately; changed under mu
	proto   atomic.Int32 // the major version of the latest response; 0 before the first

	// untracedAnswerAt is when an HTTP/2 request that was not traced last got a response,
	// in Unix nanoseconds. That response may have come by any connection.
	untracedAnswerAt atomic.Int64

	mu       sync.Mutex
	failedAt time.Time
	conns    map[string]*conn // keyed by their addresses, so that a closed one's buffers can be freed
	due      *retirement      // waits for a request to carry it
	hasAsked bool             // a retirement has been asked for since tracing began
	budget   budget
}

// A conn is what a Tracker knows of one connection. The Tracker's mu guards it.
type conn struct {
	http2       bool  // the TLS handshake chose HTTP/2
	failures    int   // in a row
	succeededAt int64 // in Unix nanoseconds
	closing     bool  // it has been given a request with Close
}

// A retirement is what a failed attempt asks for: that a later request to its host be sent with Close.
type retirement struct {
	host      string
	conn      *conn // the one that failed; nil if that is not known
	http2     bool
	largeBody bool // the failed attempt had one
}

// suits reports whether req can carry Close without harm to itself.
func (r *retirement) suits(req *http.Request, largeBody, survivesReset bool) bool {
	if req.URL.Host != r.host {
		return false
	}
	if req.Method == http.MethodConnect || req.Header.Get("Upgrade") != "" {
		return false // it wants the connection for itself
	}
	if r.http2 || !largeBody {
		return true
	}
	// An HTTP/1 server that answers early drains the body only if it keeps the connection. Otherwise
	// it resets the connection, and the answer may be lost. An upload runs that risk only if it
	// can be repeated, and uploads are what is failing.
	return r.largeBody && survivesReset
}

// isObsolete reports whether another request has carried Close to the connection meanwhile.
// Over HTTP/2, a second one would only close its successor.
func (r *retirement) isObsolete() bool {
	isClosing := r.conn != nil && r.conn.closing
	return r.http2 && isClosing
}

// noteFailure starts or prolongs the tracing. The caller holds mu.
func (t *Tracker) noteFailure() {
	t.failedAt = time.Now()
	t.tracing.Store(true)
}

// ask makes r the retirement that is due. The caller holds mu.
func (t *Tracker) ask(r retirement) { t.due, t.hasAsked = &r, true }

// stopTracing forgets all connections. The caller holds mu.
func (t *Tracker) stopTracing() {
	t.tracing.Store(false)
	t.conns, t.due, t.hasAsked = nil, nil, false
}

// connAt returns the record of the connection with the given addresses. The caller holds mu.
func (t *Tracker) connAt(addresses string, reused bool) *conn {
	// A new connection may have the addresses of an old one, and must not inherit its record.
	if c := t.conns[addresses]; c != nil && reused {
		return c
	}
	if t.conns == nil || len(t.conns) >= maxConns {
		t.conns = make(map[string]*conn)
	}
	c := new(conn)
	t.conns[addresses] = c
	return c
}
