package retry

import (
	"context"
	"sync/atomic"
)

// Watch returns a context, and a func that reports whether a call under it has given up. A
// service asks that before it answers with an error, and then tells its own caller not to
// retry, so that only the tier next to a fault retries. retryhttp.Handler and retrygrpc's server
// interceptors work this way. The func is safe for concurrent use.
//
// A call has given up if it ends with an [*Error] after it has sent a retry. It also has if its
// server says not to retry a failure that is not [Fatal], whether or not this call could have
// been repeated: a tier further down has then retried. One slow attempt, a wait that did not fit,
// or a refusal by the quota leaves the retry to the caller.
func Watch(ctx context.Context) (context.Context, func() bool) {
	w := &watcher{Context: ctx}
	return w, w.gaveUp.Load
}

// A watcher is the context that Watch returns.
type watcher struct {
	context.Context
	gaveUp atomic.Bool
}

type watcherKey struct{}

func (w *watcher) Value(key any) any {
	if key == (watcherKey{}) {
		return w
	}
	return w.Context.Value(key)
}

// tellWatchers tells every Watch above ctx that a call has given up.
func tellWatchers(ctx context.Context) {
	for {
		w, ok := ctx.Value(watcherKey{}).(*watcher)
		if !ok {
			return
		}
		w.gaveUp.Store(true)
		ctx = w.Context
	}
}

// gaveUp reports whether a call that has sent that many attempts, and fails after last for reason,
// has given up retrying, in Watch's sense.
func gaveUp(last *result, sent int, reason Reason) bool {
	if reason == 0 {
		return false
	}
	return sent > 1 || last.refusesRetry()
}
