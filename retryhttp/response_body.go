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

	// A retry waits longKeep for a body that is on its way, which is enough for a slow link or a busy
	// process. That is one which is declared to fit, or of unknown length and begun within briefKeep.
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
// Its fields are written only before RoundTrip returns, by its goroutine.
type keptBody struct {
	source io.ReadCloser
	kept   bytes.Buffer
	err    error // if set, this follows kept, and source is not read again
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

func (b *keptBody) Close() error { return b.source.Close() }

// readAndKeep reads from the source into both p and kept.
func (b *keptBody) readAndKeep(p []byte) (int, error) {
	n, err := b.source.Read(p)
	b.kept.Write(p[:n])
	b.err = err
	return n, err
}

// detach keeps what it can of a body that is declared to have length bytes, within limit, and closes
// the source. That frees the connection, which can be used again if the whole body was read.
//
// cancel ends the request's context. If it is nil, the source must bear a Close during a Read.
func (b *keptBody) detach(length int64, limit time.Duration, cancel func()) {
	source := b.source
	closeSource := sync.OnceFunc(func() { _ = source.Close() })
	if cancel == nil {
		cancel = closeSource
	}
	if b.err == nil {
		b.keepRest(length, limit, cancel)
	}
	cancel() // first, or HTTP/2's Close would wait for an upload that has stalled
	closeSource()
	b.source = http.NoBody
}

func (b *keptBody) keepRest(length int64, limit time.Duration, interrupt func()) {
	patience := briefKeep
	if length > 0 && length <= maxKept {
		patience = longKeep
	}
	start, timer := time.Now(), time.AfterFunc(min(patience, limit), interrupt)
	for p := make([]byte, 4<<10); b.err == nil && b.kept.Len() <= maxKept; {
		_, _ = b.readAndKeep(p)
		if length < 0 && patience < longKeep && timer.Stop() {
			patience = longKeep
			timer.Reset(min(patience, limit) - time.Since(start))
		}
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
