package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

var (
	errStalled      = retry.Mark(errors.New("the download stalled"), retry.Transient)
	errCannotResume = retry.Mark(errors.New("the server did not send the rest of the same file"), retry.Transient)
)

// patient sets the options of a retryer that keeps trying for 15 s after the last byte.
// The exceptions in docs/quota.md apply, such as to a second long restart soon after the first.
func patient(o *retry.StandardOptions) {
	o.MaxAttempts, o.BaseDelay, o.MaxHold = 5, time.Second, 15*time.Second
}

// A download fetches one URL into a file, over as many attempts as that takes.
type download struct {
	client *http.Client // a plain one: retryhttp's work would end at the headers
	url    string
	file   *os.File
	stall  time.Duration // the longest wait for the headers, or for more of the body

	size int64  // of what the file holds
	etag string // the version that those bytes are of, or "" if the server gave no strong ETag
}

// run returns nil once the file holds one whole version. Only ctx bounds a download that keeps progressing.
// If a server marks the end of the body only by closing the connection, no client can tell that from a cut.
func (d *download) run(ctx context.Context, r *retry.Standard) error {
	var furthest int64
	return retry.Run(ctx, r, func(ctx context.Context) error {
		added, err := d.attempt(ctx)
		// Fetching the same start again is no progress, or a server that always breaks off would be asked forever.
		resumed := added > 0 && d.size > added
		if resumed || d.size > furthest {
			furthest = max(furthest, d.size)
			return retry.Progress(err)
		}
		return err
	})
}

// attempt is fetch, ended by a stall. AttemptTimeout would also end a download that is only long.
func (d *download) attempt(ctx context.Context) (added int64, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(d.stall, func() { cancel(errStalled) })
	defer timer.Stop()

	added, err = d.fetch(ctx, timer)
	if err != nil && errors.Is(context.Cause(ctx), errStalled) {
		return added, errStalled
	}
	return added, err
}

// fetch makes one request, and returns how many bytes it wrote to the file.
func (d *download) fetch(ctx context.Context, timer *time.Timer) (added int64, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, d.url, nil)
	if err != nil {
		return 0, err
	}
	req.Header.Set("Accept-Encoding", "identity") // or net/http would unzip the body, and ranges would not match it
	if d.etag != "" {
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", d.size))
		req.Header.Set("If-Range", d.etag)
	}
	resp, err := d.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()

	total, err := d.accept(resp)
	if err != nil {
		return 0, err
	}
	added, err = io.Copy(io.NewOffsetWriter(d.file, d.size), timedReader{resp.Body, timer, d.stall})
	d.size += added
	if err == nil && d.size < total { // a server may send less than the range that was asked for
		err = io.ErrUnexpectedEOF
	}
	return added, err
}

// accept readies the file for the body of resp. It returns the size of the whole, or -1 if that is not known.
func (d *download) accept(resp *http.Response) (total int64, err error) {
	etag := resp.Header.Get("ETag")
	switch resp.StatusCode {
	case http.StatusOK: // the whole file: this is the first request, the file has changed, or the server ignores Range
		d.size, d.etag = 0, etag
		if strings.HasPrefix(etag, "W/") { // two versions may share a weak ETag
			d.etag = ""
		}
		return resp.ContentLength, d.file.Truncate(0)

	case http.StatusPartialContent, http.StatusRequestedRangeNotSatisfiable:
		var first, last int64
		_, err := fmt.Sscanf(resp.Header.Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &total)
		sameVersion := etag != "" && etag == d.etag // some servers obey Range, but ignore If-Range
		continues := err == nil && first == d.size
		if !sameVersion || !continues {
			d.etag = "" // the next attempt asks for the whole file
			return 0, errCannotResume
		}
		return total, nil
	}
	// Check knows which statuses are worth a retry, and how long to wait. It gives nil for a 404.
	return 0, cmp.Or(retryhttp.Check(resp), fmt.Errorf("the server answered %d", resp.StatusCode))
}

// A timedReader gives each read the same time, and stops the clock between reads.
type timedReader struct {
	body  io.Reader
	timer *time.Timer
	limit time.Duration
}

func (r timedReader) Read(p []byte) (int, error) {
	r.timer.Reset(r.limit)
	defer r.timer.Stop()
	return r.body.Read(p)
}
