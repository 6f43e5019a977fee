package retryhttp

import (
	"context"
	"net/http"
	"sync"

	"github.com/retryquota/retryquota/internal/retryafter"
	"github.com/retryquota/retryquota/retry"
)

// maxAdvice bounds what a watcher remembers, since a handler may run for days.
const maxAdvice = 256

// A watcher learns how the calls beneath a handler end.
type watcher struct {
	gaveUp func() bool

	mu       sync.Mutex
	received map[advice]bool // in the responses at which calls stopped
}

// An advice is a header that says whether or when to retry.
type advice struct{ name, value string }

func adviceIn(h http.Header) []advice {
	var found []advice
	add := func(name string) {
		if value := h.Get(name); value != "" {
			found = append(found, advice{name, value})
		}
	}
	add(shouldRetryHeader)
	for name := range h {
		if retryafter.IsHeader(name) {
			add(name)
		}
	}
	return found
}

type watcherKey struct{}

// watch returns a new watcher, and the context through which calls report to it.
func watch(ctx context.Context) (context.Context, *watcher) {
	ctx, gaveUp := retry.Watch(ctx)
	w := &watcher{gaveUp: gaveUp}
	return context.WithValue(ctx, watcherKey{}, w), w
}

// noteAdvice tells the watcher above ctx, if there is one, of the headers at which a call stopped.
func noteAdvice(ctx context.Context, h http.Header) {
	w, ok := ctx.Value(watcherKey{}).(*watcher)
	if !ok {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.received == nil || len(w.received) >= maxAdvice {
		w.received = make(map[advice]bool)
	}
	for _, a := range adviceIn(h) {
		w.received[a] = true
	}
}

// refusesRetry reports whether the caller is to be told not to retry the handler's response.
func (w *watcher) refusesRetry(status int, h http.Header) bool {
	if !w.gaveUp() {
		return false
	}
	isFailure := Check(&http.Response{StatusCode: status, Header: h}) != nil
	return isFailure && !w.hasOwnAdvice(h)
}

// hasOwnAdvice reports whether the handler has itself said in h whether or when to retry.
// Advice that it has only passed on, as a proxy does, does not count.
func (w *watcher) hasOwnAdvice(h http.Header) bool {
	own := h.Clone()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, a := range adviceIn(h) {
		if w.received[a] {
			own.Del(a.name)
		}
	}
	_, set := own[shouldRetryHeader]
	_, waits := RetryAfter(own)
	return set || waits
}
