package retryhttp

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	// maxKept is the most that is held in memory while a retry waits.
	maxKept = 1 << 20

	// A body gets longKeep to arrive, which is enough for a slow link or a busy process. It may
	// delay the retry for that long only if it is declared to fit, and otherwise for briefKeep.
	briefKeep, longKeep = 100 * time.Millisecond, time.Second
)

var (
	errTooLarge = errors.New("retryhttp: a body of over 1 MiB was too large to keep while waiting for a retry that was not sent")
	errTooSlow  = errors.New("retryhttp: the body was too slow to keep while waiting for a retry that was not sent")
)

// A keptBody gives the bytes that were read from a response's body before it was
// returned, and then the rest.
//
// Its fields are written only before RoundTrip returns. Between detach and wait, kept and err
// belong to the goroutine that detach starts.
type keptBody struct {
	source io.ReadCloser
	kept   bytes.Buffer
	err    error // if set, this follows kept, and source is not read again

	// These are set by detach.
	interrupt func()
	detached  chan struct{} // closed once the source has been closed
}

// keepBody puts a keptBody into resp. It returns nil if resp has nothing to keep.
func keepBody(resp *http.Response) *keptBody {
	if resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		return nil
	}
	b := &keptBody{source: resp.Body}
	resp.Body = b
	return b
}

func (b *keptBody) Read(p []byte) (int, error) {
	switch {
	case b.kept.Len() > 0:
		return b.kept.Read(p)
	case b.err != nil:
		return 0, b.err
	}
	return b.source.Read(p)
}

func (b *keptBody) Close() error {
	if b.detached == nil {
		return b.source.Close()
	}
	b.interrupt()
	b.wait()
	return nil
}

// readAndKeep reads from the source into both p and kept.
func (b *keptBody) readAndKeep(p []byte) (int, error) {
	n, err := b.source.Read(p)
	b.kept.Write(p[:n])
	b.err = err
	return n, err
}

// detach reads what it can of the body into memory, and closes the source. That frees the connection,
// which can be used again if the whole body was read. If the body is slow, the reading goes on while
// the retry waits, so call wait before Read.
//
// length is the body's declared length, and limit the longest that the reading may take.
// cancel ends the request's context. If it is nil, the source must bear a Close during a Read.
func (b *keptBody) detach(length int64, limit time.Duration, cancel func()) {
	closeSource := sync.OnceFunc(func() { _ = b.source.Close() })
	b.interrupt, b.detached = cancel, make(chan struct{})
	if cancel == nil {
		b.interrupt = closeSource
	}
	go func() {
		defer close(b.detached)
		b.keepRest(min(longKeep, limit))
		b.interrupt() // first, or HTTP/2's Close would wait for an upload that has stalled
		closeSource()
	}()
	if declaredToFit := length > 0 && length <= maxKept; declaredToFit {
		b.wait()
		return
	}
	select {
	case <-b.detached:
	case <-time.After(briefKeep):
	}
}

// wait returns when detach, if it was called, has kept all that it will. b may be nil.
func (b *keptBody) wait() {
	if b != nil && b.detached != nil {
		<-b.detached
	}
}

// keepRest reads the source into kept, for at most limit, and leaves in err why it stopped.
func (b *keptBody) keepRest(limit time.Duration) {
	if b.err != nil {
		return
	}
	timer := time.AfterFunc(limit, b.interrupt)
	for p := make([]byte, 4<<10); b.err == nil && b.kept.Len() <= maxKept; {
		_, _ = b.readAndKeep(p)
	}
	switch inTime := timer.Stop(); {
	case b.err == nil:
		b.err = errTooLarge
	case !inTime && !errors.Is(b.err, io.EOF):
		b.err = errTooSlow
	}
}
