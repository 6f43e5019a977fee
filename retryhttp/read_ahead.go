package retryhttp

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"sync"
	"time"
)

// The most that is spent on freeing a failed attempt's connection.
const (
	readAheadBytes = 64 << 10
	readAheadTime  = 100 * time.Millisecond
)

// readAhead moves a small body into memory, which frees its connection for the
// length of the backoff. resp.Body still gives every byte afterwards, since the
// caller gets resp if the retry is refused.
func readAhead(ctx context.Context, resp *http.Response) {
	if resp.Body == nil || resp.Body == http.NoBody || resp.ContentLength > readAheadBytes {
		return
	}
	b := &bufferedBody{ReadCloser: resp.Body, filled: make(chan struct{})}
	resp.Body = b
	// A Read cannot be timed out except by closing the body, hence the goroutine.
	// It ends, at the latest, when the body is closed.
	go b.fill()
	timer := time.NewTimer(readAheadTime)
	defer timer.Stop()
	select {
	case <-b.filled:
	case <-timer.C:
	case <-ctx.Done():
	}
}

type bufferedBody struct {
	io.ReadCloser
	filled chan struct{} // closed when fill has returned

	mu     sync.Mutex
	buf    bytes.Buffer
	err    error // what ended fill, if the body did
	wanted bool  // Read has been called, so fill should get out of its way
}

func (b *bufferedBody) fill() {
	defer close(b.filled)
	chunk := make([]byte, 1024)
	for more := true; more; {
		n, err := b.ReadCloser.Read(chunk)
		b.mu.Lock()
		b.buf.Write(chunk[:n])
		b.err = err
		more = err == nil && !b.wanted && b.buf.Len() <= readAheadBytes
		b.mu.Unlock()
	}
}

func (b *bufferedBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	b.wanted = true
	n, _ := b.buf.Read(p)
	b.mu.Unlock()
	if n > 0 || len(p) == 0 {
		return n, nil
	}
	<-b.filled
	switch {
	case b.buf.Len() > 0:
		return b.buf.Read(p)
	case b.err != nil:
		return 0, b.err
	}
	return b.ReadCloser.Read(p)
}
