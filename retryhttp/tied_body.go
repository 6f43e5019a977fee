package retryhttp

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

// abandonedAfter is how long a caller has to read or close a body whose declared bytes it has all had.
const abandonedAfter = time.Minute

// A tiedBody is a response's body that tells its attemptContext when it has ended or is closed.
//
// Many callers do not close a body that is empty, or whose every byte they have read, and net/http
// leaks nothing then. Over HTTP/1 the last bytes come with io.EOF. Over HTTP/2 that takes one more Read,
// which such a caller never makes, so a timer ends the attempt's context. To end it at once would
// reset the stream, which interrupts the server's handler and loses the trailers.
type tiedBody struct {
	source  io.ReadCloser
	attempt *attemptContext
	left    int64 // of an HTTP/2 body's declared length; negative if there is none

	// abandoned runs while left is 0 and no Read is under way. It is atomic because Close may come during a Read.
	abandoned atomic.Pointer[time.Timer]
}

// declaredLength returns the length of an HTTP/2 response's body. It returns -1 if that
// is not known, and for any other protocol.
func declaredLength(req *http.Request, resp *http.Response) int64 {
	switch {
	case resp.ProtoMajor != 2:
		return -1
	case req.Method == http.MethodHead:
		return 0
	case resp.StatusCode == http.StatusNoContent, resp.StatusCode == http.StatusNotModified:
		return 0
	}
	return resp.ContentLength
}

func (b *tiedBody) start(attempt *attemptContext, source io.ReadCloser, length int64) {
	b.source, b.attempt, b.left = source, attempt, length
	b.startTimerIfAllRead()
}

func (b *tiedBody) Read(p []byte) (int, error) {
	b.stopTimer()
	n, err := b.source.Read(p)
	if err != nil {
		err = b.explain(err)
		b.attempt.noteResponseOver()
		return n, err
	}
	b.left -= int64(n)
	b.startTimerIfAllRead()
	return n, nil
}

func (b *tiedBody) Close() error {
	b.stopTimer()
	defer b.attempt.noteResponseOver()
	return b.source.Close()
}

// explain returns the timeout if AttemptTimeout has caused err. HTTP/2 reports only a cancellation.
func (b *tiedBody) explain(err error) error {
	if errors.Is(err, context.Canceled) {
		if cause := context.Cause(b.attempt.ctx); errors.Is(cause, context.DeadlineExceeded) {
			return cause
		}
	}
	return err
}

func (b *tiedBody) startTimerIfAllRead() {
	if b.left == 0 {
		b.abandoned.Store(time.AfterFunc(abandonedAfter, b.attempt.noteResponseOver))
	}
}

func (b *tiedBody) stopTimer() {
	if timer := b.abandoned.Load(); timer != nil {
		timer.Stop()
	}
}
