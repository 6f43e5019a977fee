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
	// maxPreview is the most of a response's body that Check may read.
	maxPreview = 64 << 10

	// maxKept is the most that is held in memory while a retry waits.
	maxKept = 1 << 20

	// A body gets longKeep to arrive, which is enough for a slow link or a busy process. It may
	// delay the retry for that long only if it is declared to fit, and otherwise for briefKeep.
	briefKeep, longKeep = 100 * time.Millisecond, time.Second
)

var (
	errPreviewLimit = errors.New("retryhttp: Check may read only the first 64 KiB of a body")
	errTooLarge     = errors.New("retryhttp: a body of over 1 MiB was too large to keep while waiting for a retry that was not sent")
	errTooSlow      = errors.New("retryhttp: the body was too slow to keep while waiting for a retry that was not sent")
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
	detached  chan struct{} // closed when the source has been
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

// detach keeps what it can of a body that is declared to have length bytes, within limit, and closes
// the source. That frees the connection, which can be used again if the whole body was read.
// If the body is slow, this goes on while the retry waits, so call wait before Read.
//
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
	if length > 0 && length <= maxKept {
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

// checkWithPreview calls check with a resp whose body it cannot use up, close or replace.
// body is what keepBody returned.
func checkWithPreview(check func(*http.Response) error, resp *http.Response, body *keptBody) error {
	whole := resp.Body
	defer func() { resp.Body = whole }()
	resp.Body = http.NoBody
	if body != nil {
		resp.Body = (*preview)(body)
	}
	return check(resp)
}

// A preview reads the start of a keptBody without using it up.
type preview keptBody

func (b *preview) Read(p []byte) (int, error) {
	switch {
	case b.err != nil:
		return 0, b.err
	case b.kept.Len() > maxPreview:
		return 0, errPreviewLimit
	}
	// The byte beyond the limit tells a body of exactly that size from a longer one.
	return (*keptBody)(b).readAndKeep(p[:min(len(p), maxPreview+1-b.kept.Len())])
}

// Close leaves the body open for the caller.
func (*preview) Close() error { return nil }
