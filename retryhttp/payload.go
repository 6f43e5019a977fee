package retryhttp

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

// A payload supplies a request's body to one attempt after another, without ever
// copying it: by GetBody if there is one, or else by seeking.
type payload struct {
	req     *http.Request
	started bool      // next has been called
	seeker  io.Seeker // req.Body's, if that is how it is replayed
	offset  int64     // where seeker stood at first
	lease   *lease    // the latest attempt's, if that needs a lease
}

func (p *payload) empty() bool { return p.req.Body == nil || p.req.Body == http.NoBody }

// size returns the length of the body, or -1 if that is not known.
func (p *payload) size() int64 {
	if p.empty() {
		return 0
	}
	return cmp.Or(p.req.ContentLength, -1)
}

// next returns the body for the next attempt.
func (p *payload) next() (io.ReadCloser, error) {
	first := !p.started
	p.started = true
	if p.empty() {
		return p.req.Body, nil
	}
	body := p.req.Body
	shared := p.req.GetBody == nil // every attempt reads the same body
	if !first {
		var err error
		body, err = p.rewind()
		if err != nil {
			return nil, fmt.Errorf("retryhttp: rewinding the request's body: %w", err)
		}
	} else if seeker, ok := unwrap(body).(io.Seeker); ok && shared {
		// A pipe is a file too, but cannot seek.
		if offset, err := seeker.Seek(0, io.SeekCurrent); err == nil {
			p.seeker, p.offset = seeker, offset
		}
	}

	// net/http sends an in-memory body in the same packet as the headers, but only
	// if it is not wrapped. Such a body cannot fail, so it needs no lease.
	if !shared && inMemory(body) {
		return withOwnPosition(body), nil
	}
	p.lease = &lease{body: body, keep: shared, seekable: p.seeker != nil}
	return p.lease, nil
}

// request returns the copy of the request that an attempt sends, with body from next.
func (p *payload) request(ctx context.Context, body io.ReadCloser) *http.Request {
	if !p.rewindable() && expectsContinue(p.req) {
		ctx = p.lease.awaitContinue(ctx)
	}
	if p.lease != nil && p.req.GetBody == nil {
		ctx = p.lease.renewForEachConn(ctx)
	}
	req := p.req.WithContext(ctx)
	req.Body = body
	if getBody := req.GetBody; getBody != nil { // net/http calls it when it resends by itself
		req.GetBody = func() (io.ReadCloser, error) {
			body, err := getBody()
			return withOwnPosition(body), err
		}
	}
	return req
}

func expectsContinue(req *http.Request) bool {
	return strings.Contains(strings.ToLower(req.Header.Get("Expect")), "100-continue")
}

// sendThrough is base.RoundTrip, but closes the body if req's context ends meanwhile. Over HTTP/1,
// net/http would wait for a Read that has stalled, as a pipe's may, whatever the context says.
func (p *payload) sendThrough(base http.RoundTripper, req *http.Request) (*http.Response, error) {
	if l := p.lease; l != nil {
		stop := context.AfterFunc(req.Context(), func() { _ = l.Close() })
		defer stop()
	}
	return base.RoundTrip(req)
}

// forResend returns the body once more, for an attempt that a closing connection has turned away.
// It returns false if that cannot be done. ctx is the attempt's.
func (p *payload) forResend(ctx context.Context) (io.ReadCloser, bool) {
	if p.lease != nil && p.lease.renew(ctx) {
		return p.lease, true
	}
	if !p.rewindable() || ctx.Err() != nil {
		return nil, false
	}
	// The base has replaced the body, as one that compresses does, and has read ours.
	p.withdraw()
	body, err := p.next()
	return body, err == nil
}

// rewind returns the body at its start. For a stream, that holds only if none of it has been read.
func (p *payload) rewind() (io.ReadCloser, error) {
	if p.lease != nil {
		// GetBody should give a new reader, but many rewind the old one. So wait for the earlier
		// attempt's Read to return, but only briefly, since a stalled stream may never return.
		var patience <-chan time.Time
		if p.req.GetBody != nil {
			patience = time.After(time.Second)
		}
		select {
		case <-p.lease.whenIdle():
		case <-patience:
		case <-p.req.Context().Done():
			return nil, p.req.Context().Err()
		}
	}
	if p.req.GetBody != nil {
		return p.req.GetBody()
	}
	if p.seeker != nil {
		if _, err := p.seeker.Seek(p.offset, io.SeekStart); err != nil {
			return nil, err
		}
	}
	return p.req.Body, nil
}

// rewindable reports whether the body can be sent again after it has been read. One that cannot is a stream.
func (p *payload) rewindable() bool {
	if p.empty() {
		return true
	}
	return p.req.GetBody != nil || p.seeker != nil
}

// saveForRetry reports whether a retry could send the whole body. If the body is a stream
// that is still unread, the current attempt is kept from reading it until withdraw or close.
func (p *payload) saveForRetry() bool { return p.rewindable() || p.lease.pauseUnread() }

// withdraw takes the body away from an attempt that is to be retried.
func (p *payload) withdraw() {
	if p.lease != nil {
		p.lease.withdraw()
	}
}

// failed reports whether the latest attempt could not read the body.
func (p *payload) failed() bool {
	return p.lease != nil && p.lease.hasFailed()
}

// close ends the call. The body is closed once the last attempt has done with it,
// which may be after the response has arrived.
func (p *payload) close() {
	switch {
	case p.lease != nil:
		p.lease.makeLast()
	case !p.started && !p.empty():
		_ = p.req.Body.Close()
	}
}
