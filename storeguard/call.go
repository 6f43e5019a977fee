package storeguard

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// Options describes one call of [Do].
type Options struct {
	// Shard names the part of the store that the call goes to. Each fails by itself.
	Shard string

	// Insist makes the call even if the shard is down and no probe is due.
	Insist bool

	// Cooperative promises that fn returns when its context or [Call.Caller] ends. It
	// then runs on the caller's goroutine, unless it probes a shard that is down. Otherwise
	// it runs on a goroutine of its own.
	Cooperative bool
}

// Do returns fn's results, or an error when the shard is down, fn times out or panics, or
// ctx ends. An error from fn is a failure of the shard, unless it matches [ErrForeignData].
//
// fn's context has ctx's values, but ends with the timeout and not with ctx. A store that
// hangs is therefore noticed even if every caller is less patient than the timeout.
func Do[T any](ctx context.Context, g *Guard, o Options, fn func(context.Context) (T, error)) (none T, _ error) {
	c := g.admit(o)
	if c == nil {
		return none, errDown
	}
	c.start(ctx, o.Cooperative && !c.probe)
	var result T
	call := func() (err error) {
		result, err = fn(c.ctx)
		return err
	}
	if c.cooperative {
		c.run(call)
		if c.left {
			return none, ctx.Err()
		}
		<-c.ctx.Done() // the timer may be recording a timeout just now
	} else {
		go c.run(call)
		var tooLong <-chan time.Time
		if c.callerPatience > 0 {
			tooLong = time.After(c.callerPatience)
		}
		select {
		case <-c.ctx.Done():
		case <-tooLong:
			return none, errDown
		case <-ctx.Done():
			return none, ctx.Err()
		}
	}
	if c.err != nil {
		return none, c.err
	}
	return result, nil
}

// run calls fn, and ends the call with its error.
func (c *Call) run(fn func() error) {
	var err error
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the store panicked: %v", p)
		}
		if c.probe {
			c.guard.endProbe(c.shard)
		}
		if !c.left {
			c.end(err)
		}
	}()
	err = fn()
}

// A Call is one call of [Do], as a store that queues its calls sees it.
type Call struct {
	guard        *Guard // nil for a call that does not come through Do
	shard        *shard
	phase        uint64
	errorsBefore int
	probe        bool
	began        time.Time
	patience     time.Duration // the timeout, and time to connect

	callerPatience time.Duration // for a probe, how long Do waits for it

	caller, ctx context.Context
	cancel      context.CancelFunc
	cooperative bool
	left        bool // Leave was called, and records the outcome if there is one

	mu    sync.Mutex
	timer *time.Timer
	heard func() time.Time
	ended bool

	err error // the outcome, set before ctx ends
}

type callKey struct{}

// CallOf returns the call that ctx was made for. If ctx does not come from [Do], that is
// one without a timeout, whose caller's context is ctx.
func CallOf(ctx context.Context) *Call {
	if c, ok := ctx.Value(callKey{}).(*Call); ok {
		return c
	}
	return &Call{caller: ctx}
}

func (c *Call) start(caller context.Context, cooperative bool) {
	c.caller, c.cooperative = caller, cooperative
	c.ctx, c.cancel = context.WithCancel(context.WithValue(context.WithoutCancel(caller), callKey{}, c))
	if c.patience > 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.timer = time.AfterFunc(c.patience, c.expire)
	}
}

// Caller returns the context that was passed to [Do]. When it ends, call [Call.Leave].
func (c *Call) Caller() context.Context { return c.caller }

// Deadline returns when a cooperative call times out, if its caller will wait that long.
// The store may then block until that time in a client that honours deadlines.
func (c *Call) Deadline() (_ time.Time, ok bool) {
	due := c.began.Add(c.patience)
	deadline, limited := c.caller.Deadline()
	return due, c.cooperative && c.patience > 0 && (!limited || deadline.After(due))
}

// Queued says that the call waits in a queue. The timeout then runs from the time that
// heard returns, which is when the store last answered this call or one ahead of it.
func (c *Call) Queued(heard func() time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.heard = heard
}

// Leave returns the error for a call whose caller has gone. Pass nil if the call was never
// sent. Otherwise pass a func that waits for the store's answer, or for the end of fn's
// context. The Guard runs that in the background, to learn whether the store is healthy.
func (c *Call) Leave(outcome func() error) error {
	c.left = true
	switch {
	case c.guard == nil:
	case outcome != nil:
		go func() { c.end(outcome()) }()
	default:
		c.stop()
	}
	return c.caller.Err()
}

// expire times the call out, unless the store is working through a queue.
func (c *Call) expire() {
	c.mu.Lock()
	heard := c.heard
	c.mu.Unlock()
	if heard == nil {
		heard = func() time.Time { return c.guard.lastAnswerAhead(c) }
	}
	silence := time.Since(heard())
	if silence >= c.patience {
		c.end(fmt.Errorf("%w within %v", errTimeout, c.patience.Round(time.Millisecond)))
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ended {
		c.timer.Reset(c.patience - silence)
	}
}

// stop stops the timer, and reports whether the call had not ended before.
func (c *Call) stop() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer != nil {
		c.timer.Stop()
	}
	first := !c.ended
	c.ended = true
	return first
}

// end records err as the outcome, unless the call has one already.
func (c *Call) end(err error) {
	if c.stop() {
		c.err = err
		c.guard.record(c.ctx, c, err)
		c.cancel()
	}
}
