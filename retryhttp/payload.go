package retryhttp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"strings"
	"sync"
	"time"
)

// A payload supplies a request's body to one attempt after another, without ever
// copying it: by GetBody if there is one, or else by seeking.
type payload struct {
	req    *http.Request
	sent   bool
	seeker io.Seeker // req.Body's, if that is how it is replayed
	offset int64
	lease  *lease // the latest attempt's, if it needs one
}

func (p *payload) empty() bool { return p.req.Body == nil || p.req.Body == http.NoBody }

// next returns the request for the next attempt.
func (p *payload) next() (*http.Request, error) {
	first := !p.sent
	p.sent = true
	if p.empty() {
		return p.req, nil
	}
	body, shared := p.req.Body, p.req.GetBody == nil
	if !first {
		var err error
		if body, err = p.rewind(); err != nil {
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
		if first {
			return p.req, nil
		}
		req := *p.req
		req.Body = body
		return &req, nil
	}
	p.lease = &lease{req: *p.req, body: body, keep: shared, seekable: p.seeker != nil}
	p.lease.req.Body = p.lease
	return &p.lease.req, nil
}

func (p *payload) rewind() (io.ReadCloser, error) {
	if p.lease != nil {
		// GetBody should give a new reader, but many rewind the old one. That is worth
		// a short wait, and no more, since a stalled stream may never return.
		var patience <-chan time.Time
		if p.req.GetBody != nil {
			patience = time.After(time.Second)
		}
		select {
		case <-p.lease.revoke():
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

func (p *payload) rewindable() bool {
	return p.empty() || p.req.GetBody != nil || p.seeker != nil
}

// withdrawUnread takes a stream back from an attempt that has not begun to read it.
func (p *payload) withdrawUnread() bool {
	l := p.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	l.done = l.done || l.keep
	return l.keep
}

// failed reports whether the latest attempt could not read the body.
func (p *payload) failed() bool {
	if p.lease == nil {
		return false
	}
	p.lease.mu.Lock()
	defer p.lease.mu.Unlock()
	return p.lease.failed
}

// close ends the call. The body is closed once the last attempt has done with it,
// which may be after the response has arrived.
func (p *payload) close() {
	switch {
	case p.lease != nil:
		_ = p.lease.update(func() { p.lease.keep = false })
	case !p.sent && !p.empty():
		_ = p.req.Body.Close()
	}
}

// A lease is one attempt's access to a body. A transport may go on reading after
// it has returned a response, and would steal bytes from the next attempt, so the
// lease is revoked before the body is rewound.
type lease struct {
	req      http.Request // the attempt's
	body     io.ReadCloser
	seekable bool

	mu      sync.Mutex
	keep    bool // a later attempt may need body open
	done    bool // closed by the transport, or revoked
	closed  bool // body is
	failed  bool
	reading bool
	idle    chan struct{} // if set, closed when the current Read returns
}

var errLeaseOver = errors.New("retryhttp: read of a request body whose attempt is over")

func (l *lease) Read(b []byte) (int, error) {
	l.mu.Lock()
	if l.done {
		l.mu.Unlock()
		return 0, errLeaseOver
	}
	l.reading, l.keep = true, l.keep && l.seekable
	l.mu.Unlock()

	n, err := l.body.Read(b)

	l.mu.Lock()
	defer l.mu.Unlock()
	// An error that comes of being closed is not the body's fault.
	l.reading, l.failed = false, l.failed || err != nil && err != io.EOF && !l.done
	if l.idle != nil {
		close(l.idle)
		l.idle = nil
	}
	return n, err
}

func (l *lease) Close() error {
	return l.update(func() { l.done = true })
}

// revoke ends the lease, and returns a channel that is closed once no Read is under way.
func (l *lease) revoke() <-chan struct{} {
	idle := make(chan struct{})
	_ = l.update(func() {
		if l.done = true; l.reading {
			l.idle = idle
		} else {
			close(idle)
		}
	})
	return idle
}

// update runs change under mu, then closes the body if nobody needs it any more.
func (l *lease) update(change func()) error {
	l.mu.Lock()
	change()
	unused := l.done && !l.keep && !l.closed
	l.closed = l.closed || unused
	l.mu.Unlock()
	if unused {
		return l.body.Close()
	}
	return nil
}

var nopCloserTypes = [...]reflect.Type{
	reflect.TypeOf(io.NopCloser(nil)),
	reflect.TypeOf(io.NopCloser(new(bytes.Reader))),
}

// unwrap undoes io.NopCloser, behind which http.NewRequest hides most readers.
func unwrap(body io.ReadCloser) any {
	if t := reflect.TypeOf(body); t == nopCloserTypes[0] || t == nopCloserTypes[1] {
		return reflect.ValueOf(body).Field(0).Interface()
	}
	return body
}

func inMemory(body io.ReadCloser) bool {
	switch unwrap(body).(type) {
	case *bytes.Reader, *bytes.Buffer, *strings.Reader:
		return true
	}
	return body == nil || body == http.NoBody
}
