// Package conns retires connections that keep failing, so that calls leave a sick replica.
//
// net/http cannot be told to drop one connection. But a request with Close set is the last that
// its connection takes, and the pools are predictable: HTTP/1 hands out the connection that was
// freed last, and HTTP/2 the oldest that has room. So after a connection has failed, the next
// request to its host is sent with Close. If that lands on a healthy connection, it costs a
// handshake, and the sick one's next failure asks again.
package conns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// strikesOut failures in a row retire a connection.
	strikesOut = 2

	// smallBody fits in the smallest record of crypto/tls, so it takes at most one write after the
	// headers. That one succeeds even if the server has answered and closed, but a second may not.
	smallBody = 1 << 10

	// net/http does not say when a connection is closed. So all are forgotten when
	// there are maxConns of them, or when nothing has failed for watchFor.
	maxConns = 512
	watchFor = time.Minute
)

// A Watch follows the connections to one dependency. The zero value is ready for use.
// Until an attempt fails, it takes no lock, allocates nothing and traces nothing.
type Watch struct {
	on    atomic.Bool  // an attempt has failed lately; changed under mu
	proto atomic.Int32 // the major version of the latest response; 0 before the first

	mu       sync.Mutex
	failedAt time.Time
	conns    map[string]*conn // by their addresses, so that a closed one's buffers can be freed
	due      *retirement      // waits for a request to carry it
	budget   budget
}

// A conn is what is known of one connection.
type conn struct {
	strikes int
	answers int  // that were not strikes
	closing bool // it has been given a request with Close
}

// A retirement is asked for by an attempt that failed.
type retirement struct {
	host  string
	http2 bool
	large bool // the attempt had a large body
}

// An Attempt is one request under a Watch. The zero value is under none.
type Attempt struct {
	// Retires says that the request must be sent with Close. That has to be set beforehand: by the
	// time a connection is known, net/http and most wrappers have copied the request.
	Retires bool

	w     *Watch
	host  string
	large bool
	seen  *sighting // nil if the Watch was off
}

// A sighting is the connection that an attempt was given last, and its answers until then.
// The Watch's mu guards it.
type sighting struct {
	conn    *conn
	answers int
}

// Begin starts an attempt to send req, whose body has size bytes, or -1 if that is not known.
// repeatable says that req may be sent again after a reset. A nil Watch watches nothing.
func (w *Watch) Begin(req *http.Request, size int64, repeatable bool) Attempt {
	a := Attempt{w: w, host: req.URL.Host, large: size < 0 || size > smallBody}
	if w == nil || !w.on.Load() {
		return a
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	if due := w.due; due != nil && due.host == a.host && due.suits(req, a.large, repeatable) {
		w.due = nil
		a.Retires = !req.Close && w.budget.pay(now, due.http2)
	} else if now.Sub(w.failedAt) > watchFor {
		w.on.Store(false)
		w.conns, w.due = nil, nil
		return a
	}
	a.seen = new(sighting)
	return a
}

// suits reports whether req can carry Close without harm.
func (r *retirement) suits(req *http.Request, large, repeatable bool) bool {
	if req.Method == http.MethodConnect || req.Header.Get("Upgrade") != "" {
		return false // it wants the connection for itself
	}
	// An HTTP/1 server that answers early drains the body only if it keeps the connection. Otherwise
	// it resets it, and the answer may be lost. Uploads run that risk only when uploads are failing.
	return r.http2 || !large || r.large && repeatable
}

// Traced reports whether the request must be sent with a context from [Attempt.Trace].
// That is so whenever it Retires.
func (a *Attempt) Traced() bool { return a.seen != nil }

// Trace returns a context through which a learns its connection.
func (a *Attempt) Trace(ctx context.Context) context.Context {
	if !a.Traced() {
		return ctx
	}
	traced := *a // so that a itself can stay on its caller's stack
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: traced.gotConn})
}

func (a *Attempt) gotConn(got httptrace.GotConnInfo) {
	if got.Conn == nil { // from a stub
		return
	}
	w, key := a.w, fmt.Sprint(got.Conn.LocalAddr(), got.Conn.RemoteAddr())
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.conns[key]
	if c == nil || !got.Reused { // a new connection may have the addresses of an old one
		if w.conns == nil || len(w.conns) >= maxConns {
			w.conns = make(map[string]*conn)
		}
		c = new(conn)
		w.conns[key] = c
	}
	c.closing = c.closing || a.Retires
	*a.seen = sighting{c, c.answers}
}

// HasRetired reports whether the request has carried Close to a connection.
func (a *Attempt) HasRetired() bool {
	if !a.Retires {
		return false
	}
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	return a.seen.conn != nil
}

// Answered records a response. failed says that it is a Transient failure.
func (a *Attempt) Answered(resp *http.Response, failed bool) {
	w := a.w
	if w == nil {
		return
	}
	if proto := int32(resp.ProtoMajor); w.proto.Load() != proto {
		w.proto.Store(proto)
	}
	if !failed && !a.Traced() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if failed {
		w.turnOn()
	}
	if !a.Traced() || a.seen.conn == nil {
		return
	}
	c, http2 := a.seen.conn, resp.ProtoMajor == 2
	if failed {
		c.strikes++
		if c.strikes >= strikesOut && !c.closing {
			w.due = &retirement{a.host, http2, a.large}
		}
		return
	}
	w.budget.noteSuccess(c.strikes > 0)
	c.strikes = 0
	c.answers++
}

// Unanswered records that the request, which was sent with ctx, got err and no response.
// Only a timeout over HTTP/2 matters: after anything else, net/http drops a bad connection itself.
func (a *Attempt) Unanswered(ctx context.Context, err error) {
	w := a.w
	if w == nil || w.proto.Load() == 1 || !timedOut(ctx, err) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// The first failure's connection is not known. Waiting for a second timeout to name it
	// would leave a call of three attempts none for a new connection.
	silent := !w.on.Load()
	if a.Traced() {
		c := a.seen.conn
		silent = c != nil && c.answers == a.seen.answers && !c.closing
	}
	w.turnOn()
	if silent {
		w.due = &retirement{a.host, w.proto.Load() == 2, a.large}
	}
}

// turnOn is called, under mu, for each failure.
func (w *Watch) turnOn() {
	w.failedAt = time.Now()
	w.on.Store(true)
}

func timedOut(ctx context.Context, err error) bool {
	// http.Client.Timeout may cancel a request a moment before its context notices.
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return true
	}
	var netErr net.Error // as from ResponseHeaderTimeout
	return errors.Is(context.Cause(ctx), context.DeadlineExceeded) || errors.As(err, &netErr) && netErr.Timeout()
}
