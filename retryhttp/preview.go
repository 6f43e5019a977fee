package retryhttp

import (
	"errors"
	"net/http"
)

// maxPreview is the most of a response's body that Check may read.
const maxPreview = 64 << 10

var errPreviewLimit = errors.New("retryhttp: Check may read only the first 64 KiB of a body")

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
