package retryhttp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
)

// maxKept is the most of a response's body that is held in memory.
const maxKept = 64 << 10

// keepTime returns the longest that a retry waits for the body of resp. A body that is declared
// to be small is almost sure to arrive, so it gets enough time for a slow link or a busy
// process.
func keepTime(ctx context.Context, resp *http.Response) time.Duration {
	limit := 100 * time.Millisecond
	if resp.ContentLength > 0 && resp.ContentLength <= maxKept {
		limit = time.Second
	}
	return min(limit, pause.Left(ctx, time.Now())/4)
}

var (
	errPreviewLimit = errors.New("retryhttp: Check may read only the first 64 KiB of a body")
	errTooLarge     = errors.New("retryhttp: the body was too large to keep while waiting for a retry that was not sent")
	errTooSlow      = errors.New("retryhttp: the body was too slow to keep while waiting for a retry that was not sent")
)

// A responseBody gives the bytes that were read from a response's body before it was
// returned, and then the rest. It ends the attempt's context when the body is over.
//
// kept and err are written only before RoundTrip returns, by its goroutine.
type responseBody struct {
	source io.ReadCloser
	ctx    context.Context // the attempt's
	cancel context.CancelFunc

	kept bytes.Buffer
	err  error // if set, this follows kept, and source is not read again
}

// adoptBody puts a responseBody into resp, which must then call cancel. If resp
// has no body that needs the context, it calls cancel and returns nil.
func adoptBody(ctx context.Context, resp *http.Response, method string, cancel context.CancelFunc) *responseBody {
	if resp.Body == nil { // as stubs often leave it
		resp.Body = http.NoBody
	}
	switch {
	case resp.Body == http.NoBody, method == http.MethodHead,
		resp.StatusCode == http.StatusNoContent, resp.StatusCode == http.StatusNotModified,
		resp.StatusCode == http.StatusSwitchingProtocols: // its body is the connection, which is the caller's now
		cancel()
		return nil
	}
	b := &responseBody{source: resp.Body, ctx: ctx, cancel: cancel}
	resp.Body = b
	return b
}

func (b *responseBody) Read(p []byte) (int, error) {
	switch {
	case b.kept.Len() > 0:
		return b.kept.Read(p)
	case b.err != nil:
		return 0, b.err
	}
	return b.readSource(p)
}

func (b *responseBody) readSource(p []byte) (int, error) {
	n, err := b.source.Read(p)
	if err == io.EOF { // net/http does not insist on a Close after this
		b.cancel()
	}
	if errors.Is(err, context.Canceled) { // which is all that HTTP/2 says of AttemptTimeout
		if cause := context.Cause(b.ctx); errors.Is(cause, context.DeadlineExceeded) {
			return n, cause
		}
	}
	return n, err
}

func (b *responseBody) Close() error {
	defer b.cancel()
	return b.source.Close()
}

// detach keeps what it can of the body within limit and maxKept, and closes the source.
// That frees the connection, which can be used again if the whole body was read.
func (b *responseBody) detach(limit time.Duration) {
	if b.err == nil {
		// Cancelling is the one safe way to interrupt a Read.
		timer := time.AfterFunc(limit, b.cancel)
		_, err := io.Copy(io.Discard, (*preview)(b))
		inTime := timer.Stop()
		switch {
		case errors.Is(err, errPreviewLimit):
			b.err = errTooLarge
		case err != nil && !inTime:
			b.err = errTooSlow
		}
	}
	b.cancel() // first, or HTTP/2's Close would wait for an upload that has stalled
	_ = b.source.Close()
	b.source = http.NoBody
}

// checkWithPreview calls check with a resp whose body it cannot use up, close or replace.
// body is what adoptBody returned.
func checkWithPreview(check func(*http.Response) error, resp *http.Response, body *responseBody) error {
	whole := resp.Body
	if whole == http.NoBody {
		return check(resp)
	}
	defer func() { resp.Body = whole }()
	resp.Body = http.NoBody
	if body != nil {
		resp.Body = (*preview)(body)
	}
	return check(resp)
}

// A preview reads the start of a responseBody without using it up.
type preview responseBody

func (b *preview) Read(p []byte) (int, error) {
	switch {
	case b.err != nil:
		return 0, b.err
	case b.kept.Len() > maxKept:
		return 0, errPreviewLimit
	}
	// The byte beyond the limit tells a body of exactly that size from a longer one.
	n, err := (*responseBody)(b).readSource(p[:min(len(p), maxKept+1-b.kept.Len())])
	b.kept.Write(p[:n])
	b.err = err
	return n, err
}

// Close leaves the body open for the caller.
func (*preview) Close() error { return nil }
