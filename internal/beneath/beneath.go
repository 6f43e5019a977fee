// Package beneath tells a retry loop that retryhttp has stopped at a response during one of its
// attempts. The loop needs that when a client's error keeps a status, but nothing else of the
// response, as Kubernetes' do. Otherwise the two loops would multiply, and repeat a POST.
//
// A flag in the attempt's context says so exactly, but costs allocations. So a loop uses flags only
// once it has met such an error in a process where retryhttp has ever stopped. Until then, it takes
// any stop in the process during an attempt for that attempt's own, which errs towards not retrying.
package beneath

import (
	"context"
	"sync/atomic"
)

var stops atomic.Uint64

// NoteStop reports that retryhttp has stopped at the response to a request with ctx.
func NoteStop(ctx context.Context) {
	stops.Add(1)
	for f := flagIn(ctx); f != nil; f = f.outer {
		f.stopped.Store(true)
	}
}

type flag struct {
	stopped atomic.Bool
	outer   *flag // of a loop around this one
}

type flagKey struct{}

func flagIn(ctx context.Context) *flag {
	f, _ := ctx.Value(flagKey{}).(*flag)
	return f
}

// A Watch follows the attempts at one dependency. The zero value is ready, and safe for concurrent use.
type Watch struct{ usesFlags atomic.Bool }

// An Attempt is one attempt under a [Watch]. The zero value is under none.
type Attempt struct {
	nextStop uint64 // the number that the first stop after its start has
	flag     *flag
}

// Follow returns the context to make attempt a with. The first call starts a.
func (w *Watch) Follow(ctx context.Context, a *Attempt) context.Context {
	if a.nextStop == 0 {
		a.nextStop = stops.Load() + 1
		if w.usesFlags.Load() {
			a.flag = &flag{outer: flagIn(ctx)}
		}
	}
	if a.flag == nil {
		return ctx
	}
	return context.WithValue(ctx, flagKey{}, a.flag)
}

// Stopped reports whether retryhttp has stopped beneath a. Ask only if a's error cannot tell.
func (w *Watch) Stopped(a Attempt) bool {
	if a.flag != nil {
		return a.flag.stopped.Load()
	}
	latest := stops.Load()
	if a.nextStop == 0 || latest == 0 {
		return false
	}
	w.usesFlags.Store(true)
	return latest >= a.nextStop
}
