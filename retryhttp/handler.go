package retryhttp

import (
	"io"
	"net/http"

	"github.com/retryquota/retryquota/retry"
)

// Handler returns a handler that tells its clients not to retry what next has already
// retried in vain, so that retries do not multiply along a chain of services.
//
// If next answers with a 5xx after a call under the request's context has given up (see
// [retry.Watch]), the response gets the header "X-Should-Retry: false". It does not if
// next has set that header, or a wait that [RetryAfter] reads. Nothing else changes.
func Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, gaveUp := retry.Watch(r.Context())
		watched := r.WithContext(ctx)
		defer func() {
			// Outer middleware reads the route from r, and the server removes r's uploaded files.
			r.Pattern, r.MultipartForm = watched.Pattern, watched.MultipartForm
		}()
		next.ServeHTTP(newWatchingWriter(w, gaveUp), watched)
	})
}

// newWatchingWriter returns a writer that can flush and hijack only if w can, since
// handlers find that out by a type assertion.
func newWatchingWriter(w http.ResponseWriter, gaveUp func() bool) http.ResponseWriter {
	watching := &watchingWriter{w, gaveUp}
	flusher, flushes := w.(http.Flusher)
	hijacker, hijacks := w.(http.Hijacker)
	switch {
	case flushes && hijacks:
		return struct {
			*watchingWriter
			http.Flusher
			http.Hijacker
		}{watching, flusher, hijacker}
	case flushes:
		return struct {
			*watchingWriter
			http.Flusher
		}{watching, flusher}
	case hijacks:
		return struct {
			*watchingWriter
			http.Hijacker
		}{watching, hijacker}
	}
	return watching
}

// A watchingWriter adds the header in WriteHeader, the only way to send a 5xx. Its other
// methods keep the optional ones of net/http's writers within reach.
type watchingWriter struct {
	http.ResponseWriter
	gaveUp func() bool
}

func (w *watchingWriter) WriteHeader(status int) {
	if status >= http.StatusInternalServerError && w.gaveUp() && !hasAdvice(w.Header()) {
		w.Header().Set(shouldRetryHeader, "false")
	}
	w.ResponseWriter.WriteHeader(status)
}

func hasAdvice(h http.Header) bool {
	_, set := h[shouldRetryHeader]
	_, waits := RetryAfter(h)
	return set || waits
}

// Unwrap serves http.ResponseController.
func (w *watchingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// FlushError keeps http.ResponseController from settling for Flush, which reports nothing.
func (w *watchingWriter) FlushError() error {
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *watchingWriter) WriteString(s string) (int, error) {
	return io.WriteString(w.ResponseWriter, s)
}

func (w *watchingWriter) ReadFrom(r io.Reader) (int64, error) {
	if from, ok := w.ResponseWriter.(io.ReaderFrom); ok {
		return from.ReadFrom(r)
	}
	return io.Copy(w.ResponseWriter, r)
}

func (w *watchingWriter) Push(target string, opts *http.PushOptions) error {
	if pusher, ok := w.ResponseWriter.(http.Pusher); ok {
		return pusher.Push(target, opts)
	}
	return http.ErrNotSupported
}

// CloseNotify is deprecated in net/http, but some frameworks panic without it.
func (w *watchingWriter) CloseNotify() <-chan bool {
	if notifier, ok := w.ResponseWriter.(interface{ CloseNotify() <-chan bool }); ok {
		return notifier.CloseNotify()
	}
	return nil
}
