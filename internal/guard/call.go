package guard

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"
)

// Call returns fn's results, or an error when the store is down, fn times out or ctx ends.
//
// fn runs in a goroutine, since clients ignore contexts. It is not told when ctx ends,
// only when it times out: a store that hangs must be noticed even if every caller is less
// patient than the timeout.
func Call[T any](ctx context.Context, g *Guard, fn func(context.Context) (T, error)) (T, error) {
	return run(ctx, g, false, fn)
}

// Insist is Call, except that it tries a store that is down too.
func Insist[T any](ctx context.Context, g *Guard, fn func(context.Context) (T, error)) (T, error) {
	return run(ctx, g, true, fn)
}

// A Queue is where a store makes a call wait its turn.
type Queue interface {
	// Headway returns when the store last answered something that was ahead of the call.
	Headway() time.Time
}

// Queued tells the Guard that gave out ctx, if one did, that the call waits in q. The
// timeout then runs from q's latest headway, whoever else's calls are in it.
func Queued(ctx context.Context, q Queue) {
	if c, ok := ctx.Value(callKey{}).(*call); ok {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.queue = q
	}
}

// Recover turns a panic into an error, when deferred. It is for a store's work in a
// goroutine of ours, where nobody else could recover it.
func Recover(report func(error)) {
	if p := recover(); p != nil {
		report(fmt.Errorf("the store panicked: %v", p))
	}
}

// A call ends once: with fn's return or with a timeout, whichever is first. It is also
// fn's context, which has the caller's values but ends only with the call.
type call struct {
	context.Context
	cancel context.CancelFunc
	g      *Guard
	ticket ticket

	mu      sync.Mutex
	timer   *time.Timer
	due     time.Duration
	queue   Queue
	starved int // how often that has excused the store
	ended   bool

	err error // set before the context ends
}

// maxStarved is enough turns on the processor for a call to connect, send and receive.
const maxStarved = 8

type callKey struct{}

func (c *call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

func run[T any](ctx context.Context, g *Guard, insist bool, fn func(context.Context) (T, error)) (none T, _ error) {
	t, ok := g.admit(insist)
	if !ok {
		return none, errDown
	}
	c := &call{g: g, ticket: t}
	c.Context, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	if g.timeout > 0 {
		c.mu.Lock()
		c.due, c.timer = t.began+g.timeout, time.AfterFunc(g.timeout, c.expire)
		c.mu.Unlock()
	}
	var result T
	go func() {
		if t.probe {
			defer g.endProbe()
		}
		defer Recover(c.end)
		var err error
		result, err = fn(c)
		c.end(err)
	}()
	select {
	case <-c.Done():
		if c.err != nil {
			return none, c.err
		}
		return result, nil
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// expire times the call out, unless its wait is no sign of a failure.
func (c *call) expire() {
	// Timers jump the scheduler's queue, and fn does not. Going to the back of it gives
	// fn its turn, and shows whether this process is frozen or starved.
	runtime.Gosched()
	g, now := c.g, c.g.now()
	c.mu.Lock()
	queue, starved := c.queue, now-c.due > g.timeout/8 && c.starved < maxStarved
	if starved {
		c.starved++
	}
	c.mu.Unlock()

	var more time.Duration
	if queue != nil {
		more = g.timeout - time.Since(queue.Headway())
	}
	if starved || queue == nil && g.working(c.ticket.began, now) {
		more = max(more, g.timeout/2)
	}
	if more <= 0 {
		c.end(fmt.Errorf("%w within %v", errTimeout, g.timeout))
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.due = now + more; !c.ended {
		c.timer.Reset(more)
	}
}

func (c *call) end(err error) {
	c.mu.Lock()
	late := c.ended
	if c.ended = true; c.timer != nil {
		c.timer.Stop()
	}
	c.mu.Unlock()
	if !late {
		c.err = err
		c.g.record(c, c.ticket, err)
		c.cancel()
	}
}
