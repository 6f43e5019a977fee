// Package beneath tells a retry loop that retryhttp has stopped retrying a request during one of its
// attempts. The loop needs that when a client's error keeps a status, but nothing else of the
// response, as Kubernetes' do. Otherwise the two loops would multiply, and repeat a POST.
//
// A flag in the attempt's context says so exactly, but costs allocations. So an attempt gets one only
// if retryhttp has stopped somewhere in the process since the loop's last success, or at any time, once
// the loop has met such an error. Any other attempt takes any stop while it is under way for its own,
// which errs towards not retrying.
package beneath

import (
	"context"
	"sync/atomic"
)

var stops atomic.Uint64

// NoteStop reports that retryhttp has stopped retrying a request with ctx.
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
type Watch struct {
	past  atomic.Uint64 // the stops that came before a success, and so call for no flag
	asked atomic.Bool   // an error has needed Stopped
}

// An Attempt is one attempt under a [Watch]. The zero value is under none.
type Attempt struct {
	nextStop uint64 // the number that the first stop after its start has
	flag     *flag
}

// Begin starts an attempt, and reports whether that needs a flag. If so, use [Watch.Follow] instead.
func (w *Watch) Begin() (_ Attempt, needsFlag bool) {
	n := stops.Load()
	return Attempt{nextStop: n + 1}, n > w.past.Load()
}

// Follow returns the context to make attempt a with. The first call starts a.
func (w *Watch) Follow(ctx context.Context, a *Attempt) context.Context {
	if a.nextStop == 0 {
		var needsFlag bool
		if *a, needsFlag = w.Begin(); needsFlag {
			a.flag = &flag{outer: flagIn(ctx)}
		}
	}
	if a.flag == nil {
		return ctx
	}
	return context.WithValue(ctx, flagKey{}, a.flag)
}

// Succeeded notes that a has succeeded.
func (w *Watch) Succeeded(a Attempt) {
	if a.flag != nil && !w.asked.Load() {
		w.past.Store(a.nextStop - 1)
	}
}

// Stopped reports whether retryhttp has stopped beneath a. Ask only if a's error cannot tell.
func (w *Watch) Stopped(a Attempt) bool {
	if a.nextStop == 0 {
		return false
	}
	w.asked.Store(true)
	w.past.Store(0)
	if a.flag != nil {
		return a.flag.stopped.Load()
	}
	return stops.Load() >= a.nextStop
}
