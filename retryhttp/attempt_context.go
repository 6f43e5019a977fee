package retryhttp

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
)

// An attemptContext is a context that one attempt has for itself. It must end, or its parent
// would keep it, but not while the response is being read or the request is being sent.
type attemptContext struct {
	ctx    context.Context
	cancel context.CancelFunc
	body   tiedBody // the response's, once there is one

	mu                  sync.Mutex
	uploading, released bool
}

// release says that the response is over. The context ends once the upload is over too,
// since a server may answer and go on reading.
func (a *attemptContext) release() { a.update(func() { a.released = true }) }

// followUpload returns a context through which a learns whether a body is being sent.
func (a *attemptContext) followUpload(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn:      func(httptrace.GotConnInfo) { a.update(func() { a.uploading = true }) },
		WroteRequest: func(httptrace.WroteRequestInfo) { a.update(func() { a.uploading = false }) },
	})
}

func (a *attemptContext) update(change func()) {
	a.mu.Lock()
	change()
	over := a.released && !a.uploading
	a.mu.Unlock()
	if over {
		a.cancel()
	}
}

// tieTo makes resp, the answer to req, release a when its body is over.
func (a *attemptContext) tieTo(req *http.Request, resp *http.Response) {
	// The body of a 101 is the connection, which is the caller's now.
	if resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		a.release()
		return
	}
	b := &a.body
	b.source, b.attempt, b.left = resp.Body, a, -1
	// Trailers are stored by the Read that finds the end, so that has to be the caller's.
	if resp.ProtoMajor == 2 && len(resp.Trailer) == 0 {
		b.left = resp.ContentLength
		if req.Method == http.MethodHead || resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusNotModified {
			b.left = 0
		}
	}
	if b.left == 0 {
		b.readAhead()
	}
	resp.Body = b
}

// A tiedBody releases an attemptContext when it ends or is closed.
//
// net/http does not insist on a Close once every byte has been read. Over HTTP/1 the last
// bytes come with io.EOF, but over HTTP/2 it takes one more Read, which the caller may never make.
type tiedBody struct {
	source  io.ReadCloser
	attempt *attemptContext
	left    int64           // of an HTTP/2 body's declared length; negative if there is none
	ahead   chan readResult // gets the result of readAhead

	mu                   sync.Mutex
	readingAhead, closed bool
}

type readResult struct {
	data []byte
	err  error
}

func (b *tiedBody) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if b.left == 0 {
		b.left = -1
		result := <-b.ahead
		return copy(p, result.data), result.err
	}
	n, err := b.read(p)
	b.left -= int64(n)
	if err != nil {
		b.left = -1
	} else if b.left == 0 {
		b.readAhead()
	}
	return n, err
}

func (b *tiedBody) read(p []byte) (int, error) {
	n, err := b.source.Read(p)
	if errors.Is(err, context.Canceled) { // which is all that HTTP/2 says of AttemptTimeout
		if cause := context.Cause(b.attempt.ctx); errors.Is(cause, context.DeadlineExceeded) {
			err = cause
		}
	}
	if err != nil {
		b.attempt.release()
	}
	return n, err
}

// readAhead makes that last Read, which lasts until the server ends the stream. To cancel
// the context instead would reset the stream, and so interrupt the server's handler.
func (b *tiedBody) readAhead() {
	b.ahead = make(chan readResult, 1)
	b.mu.Lock()
	b.readingAhead = true
	b.mu.Unlock()
	go func() {
		data := make([]byte, 1)
		n, err := b.read(data)
		b.mu.Lock()
		closed := b.closed
		b.readingAhead = false
		b.mu.Unlock()
		if closed {
			_ = b.source.Close()
		}
		b.ahead <- readResult{data[:n], err}
	}()
}

func (b *tiedBody) Close() error {
	defer b.attempt.release()
	b.mu.Lock()
	busy := b.readingAhead
	b.closed = true
	b.mu.Unlock()
	if busy { // a wrapper's body may not bear a Close during a Read
		return nil
	}
	return b.source.Close()
}
