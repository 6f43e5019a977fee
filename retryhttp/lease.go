package retryhttp

import (
	"errors"
	"io"
	"net/http"
	"sync"
)

// A lease is one attempt's access to a body. A transport may go on reading after
// it has returned a response, and would steal bytes from the next attempt, so the
// lease is withdrawn before the body is rewound.
type lease struct {
	req      http.Request // the attempt's
	body     io.ReadCloser
	seekable bool

	mu      sync.Mutex
	keep    bool // a later attempt may need body open
	done    bool // closed by the transport, or withdrawn
	closed  bool // body is
	failed  bool
	reading bool
	idle    chan struct{} // if set, closed when the current Read returns
	paused  chan struct{} // if set, a Read waits until it is closed
}

var errLeaseOver = errors.New("retryhttp: read of a request body whose attempt is over")

func (l *lease) Read(b []byte) (int, error) {
	l.mu.Lock()
	if paused := l.paused; paused != nil {
		l.mu.Unlock()
		<-paused
		l.mu.Lock()
	}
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

// resume lets paused reads go on. The caller holds mu.
func (l *lease) resume() {
	if l.paused != nil {
		close(l.paused)
		l.paused = nil
	}
}

// whenIdle returns a channel that is closed once no Read is under way.
func (l *lease) whenIdle() <-chan struct{} {
	idle := make(chan struct{})
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.reading {
		l.idle = idle
	} else {
		close(idle)
	}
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
