package retryhttp

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// maxSends is the most times that one attempt is handed to a base whose connections turn it away.
const maxSends = 5

// send passes the request to base, with the body that payload has made for this attempt.
// It sets either e.resp or e.err.
func (e *exchange) send(call *retry.Call, base http.RoundTripper, payload *payload, body io.ReadCloser) {
	ctx := e.context(call, base, payload)
	defer e.tracked.Leave(ctx)
	if e.err = e.tracked.Enter(ctx); e.err != nil {
		if body != nil {
			_ = body.Close() // as the base would have
		}
		return
	}

	resp, err := e.sendUntilTaken(ctx, base, payload, body) //nolint:bodyclose // e owns it
	if resp == nil && err == nil {
		err = fmt.Errorf("retryhttp: %T returned neither a response nor an error", base)
	}
	if err != nil {
		e.err = err
		e.tracked.Unanswered(ctx, err)
		return
	}
	e.adopt(resp)
}

// context returns the context for the attempt, with the traces that it needs.
func (e *exchange) context(call *retry.Call, base http.RoundTripper, payload *payload) context.Context {
	ctx := e.req.Context()
	if e.timeout > 0 {
		e.start = time.Now()
	}
	if e.needsOwnContext(base, payload) {
		e.ownCtx = new(attemptContext)
		e.ownCtx.ctx, e.ownCtx.cancel = call.StreamContext()
		ctx = e.ownCtx.ctx
		if !payload.empty() {
			ctx = e.ownCtx.followUpload(ctx)
		}
	}
	if !e.repeatable {
		ctx, e.delivery = followDelivery(ctx, isDirect(base))
	}
	return e.tracked.Trace(ctx)
}

// needsOwnContext reports whether the attempt needs a context that can be canceled by itself.
//
// Such a context is the sure way to interrupt an error body that stalls, but is most of the cost of
// a success. With net/http's own transport, Close interrupts a body too, unless the body is being
// decompressed. A compressed error body then keeps its connection until the retry.
func (e *exchange) needsOwnContext(base http.RoundTripper, payload *payload) bool {
	transport, direct := base.(*http.Transport)
	switch {
	case !direct: // its bodies may not bear a Close during a Read
		return true
	case e.timeout > 0:
		return true
	case payload.lease != nil: // the upload may stall
		return true
	case transport.MaxConnsPerHost > 0: // another request could be waiting for the connection
		return true
	case e.gzips: // the dependency has been seen to compress its errors
		return true
	}
	return false
}

// sendUntilTaken calls the base, and calls it again if a closing connection has turned the request away.
func (e *exchange) sendUntilTaken(ctx context.Context, base http.RoundTripper, payload *payload, body io.ReadCloser) (*http.Response, error) {
	for sends := 1; ; sends++ {
		e.sent = e.request(ctx, base, payload, body)
		resp, err := payload.sendThrough(base, e.sent)
		if sends == maxSends || !e.wasTurnedAway(err) {
			return resp, err
		}
		var ok bool
		if body, ok = payload.forResend(ctx); !ok {
			return nil, err
		}
	}
}

// wasTurnedAway reports whether err says that an HTTP/2 connection, which was closing, did not take the
// request. net/http would have tried another connection, but it had closed the body, and had no GetBody.
func (e *exchange) wasTurnedAway(err error) bool {
	if err == nil || !strings.Contains(err.Error(), "net/http: cannot rewind body after connection loss") {
		return false
	}
	// A base that fails over may have delivered the request by another connection first.
	return e.repeatable || !e.delivery.wroteHeaders.Load()
}

// request returns the request for the base: the caller's own, if nothing about it differs.
func (e *exchange) request(ctx context.Context, base http.RoundTripper, payload *payload, body io.ReadCloser) *http.Request {
	traced := e.delivery != nil || e.tracked.NeedsTrace()
	sameContext := e.ownCtx == nil && !traced
	if sameContext && payload.empty() {
		return e.req
	}
	sent := payload.request(ctx, body)
	sent.Close = sent.Close || e.tracked.CarriesClose
	if !isDirect(base) { // it may sign the request or add to it, and each attempt must start afresh
		u := *sent.URL
		sent.URL, sent.Header = &u, sent.Header.Clone()
	}
	return sent
}

// adopt makes the base's response fit to be handed to the caller, and sets e.resp.
func (e *exchange) adopt(resp *http.Response) {
	// Callers make their next request from resp.Request, so its context must outlive the attempt's.
	switch theirs := resp.Request; {
	case theirs == nil, theirs == e.sent:
		resp.Request = e.req
	case theirs != e.req && theirs.Context().Done() != nil:
		// The base made a request of its own, with a context that can end. Keep only that context's values.
		resp.Request = theirs.WithContext(withValues{e.req.Context(), context.WithoutCancel(theirs.Context())})
		resp.Request.Close = resp.Request.Close && !e.tracked.CarriesClose
	}
	if resp.Body == nil { // as stubs often leave it
		resp.Body = http.NoBody
	}
	if e.ownCtx != nil {
		e.ownCtx.tieTo(e.sent, resp)
	}
	e.resp = resp
}

// withValues is the caller's context with the values of an attempt's. The attempt's
// trace is left out, or it would mistake the connection of a later request for its own.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	value := c.values.Value(key)
	if _, ok := value.(*httptrace.ClientTrace); ok {
		return c.Context.Value(key)
	}
	return value
}
