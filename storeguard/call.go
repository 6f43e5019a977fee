package storeguard

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

// Options describes one call of [Do].
type Options struct {
	// Shard names the part of the store that the call goes to. Each fails by itself.
	Shard string

	// Insist makes the call even if the shard is down and no probe is due.
	Insist bool

	// Cooperative promises that fn returns when its context or [Call.Caller] ends. It
	// then needs no goroutine of its own, unless it probes a shard that is down.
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
	c.caller, c.cooperative = ctx, o.Cooperative && !c.probe
	c.ctx, c.cancel = context.WithCancel(context.WithValue(context.WithoutCancel(ctx), callKey{}, c))
	var result T
	call := func() (err error) {
		result, err = fn(c.ctx)
		return err
	}
	if c.cooperative {
		c.run(call)
	} else {
		go c.run(call)
	}
	if err := c.wait(); err != nil {
		return none, err
	}
	return result, nil
}

// A Call is one call of [Do], as a store that queues its calls sees it.
type Call struct {
	guard        *Guard // nil for a call that does not come through Do
	shard        *shard
	phase        uint64
	errorsBefore int
	probe        bool
	cooperative  bool
	began        time.Time
	patience     time.Duration // the timeout, and time to connect

	caller, ctx context.Context
	cancel      context.CancelFunc
	outcome     func() error // as given to Leave

	ended atomic.Bool
	err   error // set before ctx ends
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

// Caller returns the context that was passed to [Do]. When it ends, call [Call.Leave].
func (c *Call) Caller() context.Context { return c.caller }

// Deadline returns when a cooperative call times out, if its caller will wait that long.
// The store may then block until that time in a client that honours deadlines.
func (c *Call) Deadline() (_ time.Time, ok bool) {
	due := c.began.Add(c.patience)
	deadline, limited := c.caller.Deadline()
	return due, c.cooperative && c.patience > 0 && (!limited || deadline.After(due))
}

// Leave returns the error for a call whose caller has gone. Pass nil if the call was never
// sent. Otherwise pass a func that waits for the store's answer, or for the end of fn's
// context. The Guard runs that in the background, to learn whether the store is healthy.
func (c *Call) Leave(outcome func() error) error {
	c.outcome = outcome
	if outcome == nil {
		c.ended.Store(true)
	}
	return c.caller.Err()
}

// run calls fn, and ends the call with its error unless that has timed out.
func (c *Call) run(fn func() error) {
	stop := func() bool { return false }
	if c.patience > 0 {
		stop = time.AfterFunc(c.patience, c.expire).Stop
	}
	var err error
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the store panicked: %v", p)
		}
		if c.probe {
			c.shard.probes.Add(-1)
		}
		if c.outcome != nil {
			go func() { c.end(err, c.outcome()); stop() }()
			return
		}
		c.end(err, err)
		stop()
	}()
	err = fn()
}

// wait returns the call's error, or the reason for which its caller waits no longer.
func (c *Call) wait() error {
	var tooLong <-chan time.Time
	if c.probe && c.patience > 0 {
		tooLong = time.After(c.patience)
	}
	select {
	case <-c.ctx.Done():
	case <-tooLong:
		return errDown
	case <-c.caller.Done():
		if c.ctx.Err() == nil { // an answer that is already here has been counted
			return c.caller.Err()
		}
	}
	return c.err
}

// expire times the call out, or looks again when the Guard gives it longer.
func (c *Call) expire() {
	if left := c.guard.timeLeft(c); left > 0 && !c.ended.Load() {
		time.AfterFunc(left, c.expire)
		return
	}
	err := fmt.Errorf("no answer within %v", time.Since(c.began).Round(time.Millisecond))
	c.end(err, err)
}

// end gives err to the caller, and the store's outcome to the Guard. Only the first time counts.
func (c *Call) end(err, outcome error) {
	if !c.ended.Swap(true) {
		c.err = err
		c.guard.record(c, outcome)
		c.cancel()
	}
}
