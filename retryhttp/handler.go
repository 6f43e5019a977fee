package retryhttp

import (
	"io"
	"net/http"
	"strings"
)

// Handler returns a handler that tells its clients not to retry what next has already
// retried in vain, so that retries do not multiply along a chain of services.
//
// If a call under the request's context has given up (see [retry.Watch]), and next answers
// with a 5xx or anything else that [Check] rejects, such as a 429, the response gets the header
// "X-Should-Retry: false". The header is not added if next has itself set that header, or a wait
// that [RetryAfter] reads. Values that next only copies from a response at which a [Transport]
// gave up do not count as its own. Nothing else changes.
//
// An httputil.ReverseProxy needs Handler around it and a [Transport] beneath. A wait that it
// forwards then stays in the response, and a forwarded "X-Should-Retry: true" becomes "false".
func Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, watcher := watch(r.Context())
		watched := r.WithContext(ctx)
		defer copyBack(r, watched)
		next.ServeHTTP(newWatchingWriter(w, watcher), watched)
	})
}

// copyBack gives r what routing and parsing have added to its copy. Outer middleware reads
// that from r, and the server removes r's uploaded files. Assigning the whole request would
// race with middleware that reads r while the handler runs.
func copyBack(r, watched *http.Request) {
	r.Pattern, r.Form, r.PostForm, r.MultipartForm = watched.Pattern, watched.Form, watched.PostForm, watched.MultipartForm
	for _, rest, found := strings.Cut(r.Pattern, "{"); found; _, rest, found = strings.Cut(rest, "{") {
		name := rest[:max(strings.IndexAny(rest, "}.:"), 0)] // of {name}, {name...} or a router's {name:regexp}
		if value := watched.PathValue(name); value != r.PathValue(name) {
			r.SetPathValue(name, value)
		}
	}
}

// newWatchingWriter returns a writer that can flush and hijack only if w can, since
// handlers find that out by a type assertion.
func newWatchingWriter(w http.ResponseWriter, watcher *watcher) http.ResponseWriter {
	watching := &watchingWriter{w, watcher}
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

// A watchingWriter adds the header in WriteHeader, the only way to send an error. Its other
// methods pass on the optional methods of net/http's writers.
type watchingWriter struct {
	http.ResponseWriter
	watcher *watcher
}

func (w *watchingWriter) WriteHeader(status int) {
	if w.watcher.refusesRetry(status, w.Header()) {
		w.Header().Set(shouldRetryHeader, "false")
	}
	w.ResponseWriter.WriteHeader(status)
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
