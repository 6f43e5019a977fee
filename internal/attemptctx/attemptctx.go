// Package attemptctx is the context of one attempt. It carries the attempt's number down to the code
// that makes the attempt, and carries news of retryhttp's stops back up to the retry loop.
//
// A loop needs that news when a client's error keeps an HTTP status but no headers, as Kubernetes'
// errors do. Without it, the loop would retry what retryhttp has already retried, or repeat a POST.
package attemptctx

import (
	"context"
	"sync/atomic"
)

// A Context belongs to one attempt. It is safe for concurrent use.
type Context struct {
	context.Context
	number int
	stops  atomic.Pointer[stop] // the latest
}

// A stop is an entry in a list that has each status once. An entry never changes.
type stop struct {
	status  int
	earlier *stop
}

// New returns the context of the attempt with the given number, counted from 1.
func New(parent context.Context, number int) *Context {
	return &Context{Context: parent, number: number}
}

type key struct{}

// Value implements context.Context.
func (c *Context) Value(k any) any {
	if k == (key{}) {
		return c
	}
	return c.Context.Value(k)
}

// innermost returns the nearest attempt that ctx belongs to, or nil.
func innermost(ctx context.Context) *Context {
	c, _ := ctx.Value(key{}).(*Context)
	return c
}

// Number returns the number of the nearest attempt that ctx belongs to, or 0 if there is none.
func Number(ctx context.Context) int {
	if c := innermost(ctx); c != nil {
		return c.number
	}
	return 0
}

// NoteStop tells every attempt that ctx belongs to that retryhttp has stopped retrying a request.
// status is that of the last response, or 0 if there was none.
func NoteStop(ctx context.Context, status int) {
	for c := innermost(ctx); c != nil; c = innermost(c.Context) {
		c.add(status)
	}
}

// ForgetStops clears the stops of the nearest attempt that ctx belongs to. It is for a loop that sees
// the response itself, and so need not guess from a status.
func ForgetStops(ctx context.Context) {
	if c := innermost(ctx); c != nil {
		c.stops.Store(nil)
	}
}

func (c *Context) add(status int) {
	for {
		latest := c.stops.Load()
		if latest.includes(status) || c.stops.CompareAndSwap(latest, &stop{status, latest}) {
			return
		}
	}
}

func (s *stop) includes(status int) bool {
	for ; s != nil; s = s.earlier {
		if s.status == status {
			return true
		}
	}
	return false
}

// StoppedAt reports whether retryhttp has stopped at a response with that status during the attempt.
// A status of 0 stands for one that is not known, and matches any stop.
func (c *Context) StoppedAt(status int) bool {
	stops := c.stops.Load()
	if status == 0 {
		return stops != nil
	}
	return stops.includes(status)
}
