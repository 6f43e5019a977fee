package retryhttp

import (
	"context"
	"errors"
	"io"
	"net/http/httptrace"
	"sync"
	"time"
)

// A lease is one attempt's access to a body. A transport may go on reading after
// it has returned a response, and would steal bytes from the next attempt, so the
// lease is withdrawn before the body is rewound.
//
// The transport closes only the lease. The body itself is closed once the lease is done
// and no later attempt may need the body.
type lease struct {
	body     io.ReadCloser
	seekable bool

	mu      sync.Mutex
	keep    bool          // a later attempt may need body open
	done    bool          // closed by the transport, or withdrawn
	closed  bool          // body has been closed
	begun   bool          // Read has been called
	failed  bool          // a Read of body has returned an error
	reading bool          // a Read of body is under way
	idle    chan struct{} // if set, closed when the current Read returns
	paused  chan struct{} // if set, a Read waits until it is closed
	lapse   *time.Timer   // if set, the pause is provisional, and this ends it
}

// continuePatience is how long a stream is kept from a server that has answered without asking for it.
const continuePatience = time.Second

var errLeaseOver = errors.New("retryhttp: read of a request body whose attempt is over")

func (l *lease) Read(b []byte) (int, error) {
	l.mu.Lock()
	for l.paused != nil {
		paused := l.paused
		l.mu.Unlock()
		<-paused
		l.mu.Lock()
	}
	if l.done {
		l.mu.Unlock()
		return 0, errLeaseOver
	}
	l.begun, l.reading = true, true
	if !l.seekable {
		l.keep = false // a stream that has been read is of no use to a later attempt
	}
	l.mu.Unlock()

	n, err := l.body.Read(b)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.reading = false
	broke := err != nil && err != io.EOF
	if broke && !l.done { // an error that comes of being closed is not the body's fault
		l.failed = true
	}
	if l.idle != nil {
		close(l.idle)
		l.idle = nil
	}
	return n, err
}

func (l *lease) Close() error {
	return l.update(func() { l.done = true })
}

// withdraw ends the attempt's access, because a retry follows.
func (l *lease) withdraw() {
	_ = l.update(func() {
		l.done = true
		l.resume()
	})
}

// makeLast says that no attempt follows. This one may go on reading, and its Close closes the body.
func (l *lease) makeLast() {
	_ = l.update(func() {
		l.keep = false
		l.resume()
	})
}

func (l *lease) hasFailed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.failed
}

// renew undoes the transport's Close, if the body is open and unread, and reports whether it is.
// ctx is the attempt's.
func (l *lease) renew(ctx context.Context) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	untouched := l.keep && !l.begun
	if !untouched || ctx.Err() != nil {
		return false
	}
	if l.done {
		l.done = false
		context.AfterFunc(ctx, func() { _ = l.Close() }) // net/http does not close a body twice
	}
	return true
}

// renewForEachConn returns a context that renews l whenever the request is given a connection. An
// HTTP/2 connection that is closing may turn a request away, and then closes its body. If another
// connection is at hand, net/http sends the request there with that same body.
func (l *lease) renewForEachConn(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { l.renew(ctx) }})
}

// awaitContinue is for a request with "Expect: 100-continue". Over HTTP/1, net/http sends the body even
// after a refusal, which would use up a stream before the retryer has decided. So the context that
// awaitContinue returns pauses an unread stream at the first byte of an answer, unless that answer is
// 100 Continue. The pause lapses after continuePatience, since the server may be waiting for the body.
func (l *lease) awaitContinue(ctx context.Context) context.Context {
	proceed := func() {
		_ = l.update(func() {
			if l.lapse != nil {
				l.resume()
			}
		})
	}
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotFirstResponseByte: func() {
			_ = l.update(func() {
				unread := l.keep && !l.done
				if unread && l.paused == nil {
					l.paused, l.lapse = make(chan struct{}), time.AfterFunc(continuePatience, proceed)
				}
			})
		},
		Got100Continue: proceed,
	})
}

// pauseUnread reports whether the attempt has yet to read from a stream. If so, reads block
// until resume is called. A retry needs the whole stream, but if there is no retry, the stream
// must still go to a server that answered early.
func (l *lease) pauseUnread() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopLapse()
	if l.keep && l.paused == nil {
		l.paused = make(chan struct{})
	}
	return l.keep
}

// stopLapse makes a provisional pause last until resume is called. The caller holds mu.
func (l *lease) stopLapse() {
	if l.lapse != nil {
		l.lapse.Stop()
		l.lapse = nil
	}
}

// resume lets paused reads go on. The caller holds mu.
func (l *lease) resume() {
	l.stopLapse()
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
	unneeded := l.done && !l.keep
	mustClose := unneeded && !l.closed
	l.closed = l.closed || unneeded
	l.mu.Unlock()
	if mustClose {
		return l.body.Close()
	}
	return nil
}
