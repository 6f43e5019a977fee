package conns

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"time"
)

// An Attempt is one request under a Tracker. The zero value is under none.
//
// An adapter gets one from [Tracker.Begin], sends the request with the context from [Attempt.Trace], and
// reports the result to [Attempt.Answered] or [Attempt.Unanswered]. An adapter that has [Gates] also
// calls [Attempt.Enter] before it sends the request, and [Attempt.Leave] afterwards.
type Attempt struct {
	// CarriesClose says that the request must be sent with Close, to retire its connection.
	// That has to be set beforehand: by the
	// time a connection is known, net/http and most wrappers have copied the request.
	CarriesClose bool

	retiresHTTP2 bool
	largeBody    bool
	host         string
	beganAt      int64 // in Unix nanoseconds; 0 if the attempt is not traced and no HTTP/2 has been seen

	tracker *Tracker
	traced  *traced // nil unless the tracker was tracing
	gates   *Gates
	passage *passage // nil unless the host has a gate
}

// traced is what the trace of an attempt has shown. The Tracker's mu guards it.
type traced struct {
	conn         *conn // the latest that the request was given
	reused       bool  // conn had carried a request before
	wroteHeaders bool
}

// Begin starts an attempt to send req, whose body has size bytes, or -1 if that is not known.
// survivesReset says that req may be sent again after a reset. A nil Tracker retires nothing.
// gates may be nil for an adapter that leaves HTTP/2 alone.
func (t *Tracker) Begin(req *http.Request, size int64, survivesReset bool, gates *Gates) (a Attempt) {
	a.tracker, a.host = t, req.URL.Host
	a.largeBody = size < 0 || size > smallBody
	a.gates, a.passage = gates, gates.passageTo(a.host)
	switch {
	case t == nil:
	case t.tracing.Load():
		a.beginTraced(req, survivesReset)
	case t.proto.Load() == 2:
		a.beganAt = time.Now().UnixNano()
	}
	return a
}

func (a *Attempt) beginTraced(req *http.Request, survivesReset bool) {
	t := a.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	a.beganAt = now.UnixNano()
	if due := t.due; due != nil && due.suits(req, a.largeBody, survivesReset) {
		t.due = nil
		if !req.Close && !due.isObsolete() {
			a.takeOn(due, now)
		}
	} else if now.Sub(t.failedAt) > forgetAfter {
		t.stopTracing()
		return
	}
	a.traced = new(traced)
}

// takeOn makes the attempt carry r, if the host's gate and the budget allow it. The caller holds the Tracker's mu.
func (a *Attempt) takeOn(r *retirement, now time.Time) {
	if !a.passage.reserve() {
		return
	}
	if !a.tracker.budget.pay(now, r.http2) {
		a.passage.unreserve()
		return
	}
	a.CarriesClose, a.retiresHTTP2 = true, r.http2
}

// Enter waits while the host's HTTP/2 connection is being replaced. It returns an error if ctx
// ends first, and the request must then not be sent.
func (a *Attempt) Enter(ctx context.Context) error {
	if a.passage == nil {
		return nil
	}
	return a.passage.enter(ctx)
}

// Leave must follow each Enter, once the base has returned or panicked. ctx is the request's.
func (a *Attempt) Leave(ctx context.Context) {
	if a.passage != nil {
		a.passage.leave(ctx)
	}
}

// NeedsTrace reports whether the request must be sent with a context from [Attempt.Trace].
// That is so whenever it carries Close.
func (a *Attempt) NeedsTrace() bool { return a.traced != nil || a.passage != nil }

// Trace returns a context through which the attempt follows its request.
func (a *Attempt) Trace(ctx context.Context) context.Context {
	if !a.NeedsTrace() {
		return ctx
	}
	onHeap := *a // so that a itself can stay on its caller's stack
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn:      onHeap.getConn,
		GotConn:      func(got httptrace.GotConnInfo) { onHeap.gotConn(ctx, got) },
		WroteHeaders: onHeap.wroteHeaders,
	})
}

func (a *Attempt) getConn(string) {
	if a.passage != nil {
		a.passage.askedForConn()
	}
}

func (a *Attempt) gotConn(ctx context.Context, got httptrace.GotConnInfo) {
	if a.traced == nil || got.Conn == nil { // a stub may report no connection
		return
	}
	addresses := fmt.Sprint(got.Conn.LocalAddr(), got.Conn.RemoteAddr())
	http2 := negotiatedHTTP2(got.Conn)

	a.tracker.mu.Lock()
	c := a.tracker.connAt(addresses, got.Reused)
	c.http2 = http2
	c.closing = c.closing || a.CarriesClose
	*a.traced = traced{conn: c, reused: got.Reused}
	a.tracker.mu.Unlock()

	othersShareIt := got.Reused && (http2 || a.retiresHTTP2)
	if a.CarriesClose && othersShareIt {
		a.passage.closeGate(ctx)
	}
}

// negotiatedHTTP2 tells the protocol of a connection that may never have answered.
func negotiatedHTTP2(c net.Conn) bool {
	secure, ok := c.(interface{ ConnectionState() tls.ConnectionState })
	return ok && secure.ConnectionState().NegotiatedProtocol == "h2"
}

func (a *Attempt) wroteHeaders() {
	if a.traced != nil {
		a.tracker.mu.Lock()
		a.traced.wroteHeaders = true
		a.tracker.mu.Unlock()
	}
	if a.passage != nil {
		a.passage.gotStream()
	}
}

// HasRetired reports whether the request has carried Close to a connection that was in use.
// It has not if the base dialed a connection just for this request, as x/net's http2.Transport does.
func (a *Attempt) HasRetired() bool {
	if !a.CarriesClose {
		return false
	}
	a.tracker.mu.Lock()
	defer a.tracker.mu.Unlock()
	return a.traced.reused && a.traced.conn.closing
}

// Answered records a response. failed says that it is a Transient failure.
func (a *Attempt) Answered(resp *http.Response, failed bool) {
	t, http2 := a.tracker, resp.ProtoMajor == 2
	if t == nil {
		return
	}
	if proto := int32(resp.ProtoMajor); t.proto.Load() != proto {
		t.proto.Store(proto)
	}
	if http2 && a.traced == nil {
		t.untracedAnswerAt.Store(time.Now().UnixNano())
	}
	switch {
	case failed:
		a.noteFailedAnswer(http2)
	case a.traced != nil:
		a.noteSuccess()
	}
}

func (a *Attempt) noteFailedAnswer(http2 bool) {
	if http2 {
		a.gates.noteFailure(a.host)
	}
	t := a.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	t.noteFailure()
	c := a.conn()
	if c == nil {
		return
	}
	c.failures++
	if c.failures >= maxFailures && !c.closing {
		t.ask(retirement{host: a.host, conn: c, http2: http2, largeBody: a.largeBody})
	}
}

func (a *Attempt) noteSuccess() {
	a.tracker.mu.Lock()
	defer a.tracker.mu.Unlock()
	if c := a.conn(); c != nil {
		a.tracker.budget.noteSuccess(c.failures > 0)
		c.failures, c.succeededAt = 0, time.Now().UnixNano()
	}
}

// Unanswered records that the request, which was sent with ctx, got err and no response.
// Only a timeout over HTTP/2 is a failure: after anything else, net/http drops a bad connection itself.
func (a *Attempt) Unanswered(ctx context.Context, err error) {
	t := a.tracker
	if t == nil || t.proto.Load() == 1 {
		return
	}
	if timedOut(ctx, err) {
		a.noteTimeout()
	}
	if a.CarriesClose {
		a.undoUnsentClose()
	}
}

func (a *Attempt) noteTimeout() {
	a.gates.noteFailure(a.host)
	t := a.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	t.noteFailure()
	if a.metSilence() {
		c, http2 := a.conn(), t.proto.Load() == 2
		if c != nil && c.http2 {
			http2 = true
		}
		t.ask(retirement{host: a.host, conn: c, http2: http2, largeBody: a.largeBody})
	}
}

// metSilence reports whether the attempt, which has timed out, should retire its connection
// because that has stopped answering. The caller holds the Tracker's mu.
func (a *Attempt) metSilence() bool {
	answeredAt := a.tracker.untracedAnswerAt.Load()
	switch c := a.conn(); {
	case a.traced == nil:
		// The connection is not known. To wait for a second timeout that names it would leave a call of
		// three attempts none for a new connection. So the first such timeout may retire one.
		if a.tracker.hasAsked {
			return false
		}
	case c == nil || c.closing:
		return false
	default:
		answeredAt = max(answeredAt, c.succeededAt)
	}
	return answeredAt <= a.beganAt && time.Since(time.Unix(0, answeredAt)) >= minSilence
}

// undoUnsentClose lets a connection be retired again if the request with Close ended before
// it was written. An HTTP/2 connection then stays in the pool.
func (a *Attempt) undoUnsentClose() {
	a.tracker.mu.Lock()
	defer a.tracker.mu.Unlock()
	if c := a.conn(); c != nil && !a.traced.wroteHeaders {
		c.closing = false
	}
}

// conn returns the attempt's connection, or nil if that is not known. The caller holds the Tracker's mu.
func (a *Attempt) conn() *conn {
	if a.traced == nil {
		return nil
	}
	return a.traced.conn
}

func timedOut(ctx context.Context, err error) bool {
	// http.Client.Timeout may cancel a request a moment before its context notices.
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return true
	}
	if errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		return true
	}
	var netErr net.Error // as from ResponseHeaderTimeout
	return errors.As(err, &netErr) && netErr.Timeout()
}
