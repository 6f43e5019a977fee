package storeguard

import (
	"context"
	"errors"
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
	c.caller = ctx
	c.ctx, c.cancel = context.WithCancel(context.WithValue(context.WithoutCancel(ctx), callKey{}, c))
	var result T
	go c.run(func() (err error) {
		result, err = fn(c.ctx)
		return err
	})
	if err := c.wait(); err != nil {
		return none, err
	}
	return result, nil
}

// A Call is one call of [Do], as a store that queues its calls sees it.
type Call struct {
	guard *Guard // nil for a call that does not come through Do
	shard *shard
	probe bool
	began time.Time

	// The shard's phase and its count of errors when the call began.
	phase        uint64
	errorsBefore int

	// patience is how long the shard may be silent: the timeout, plus time to connect. 0 is no limit.
	patience time.Duration

	caller     context.Context // as passed to Do
	callerSeen atomic.Bool     // the store has called Caller

	ctx    context.Context // the store's, which ends with the call
	cancel context.CancelFunc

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

// Caller returns the context that was passed to [Do]. If that ends before the call has been
// sent, the store should drop the call and return that context's error, which does not count
// as a failure. A call that has been sent should run on, since it shows whether the store is healthy.
func (c *Call) Caller() context.Context {
	c.callerSeen.Store(true)
	return c.caller
}

// Deadline returns the latest time at which the caller can still get an answer. That is the
// caller's own deadline, or the end of [Guard.MaxWait] if that comes first. A store with a
// backlog can skip the calls that it would answer too late.
func (c *Call) Deadline() (_ time.Time, ok bool) {
	deadline, ok := c.caller.Deadline()
	if c.patience == 0 {
		return deadline, ok
	}
	if timeout := c.began.Add(c.guard.MaxWait()); !ok || timeout.Before(deadline) {
		return timeout, true
	}
	return deadline, true
}

// run calls fn, and ends the call with its error unless the call has timed out.
func (c *Call) run(fn func() error) {
	if c.patience > 0 {
		defer time.AfterFunc(c.patience, c.expire).Stop()
	}
	var err error
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the store panicked: %v", p)
		}
		if c.probe {
			c.shard.probes.Add(-1)
		}
		c.end(c.outcomeOf(err), err)
	}()
	err = fn()
}

// An outcome is what the end of a call says about its shard.
type outcome int

const (
	answered    outcome = iota
	foreignData         // the shard answered that the key holds someone else's data
	dropped             // the call was never sent, since its caller had left
	failed              // the store returned an error
	overloaded          // the call waited too long, while the shard answered others
	timedOut            // the shard has been silent for too long
)

// outcomeOf classifies the error that the store returned.
func (c *Call) outcomeOf(err error) outcome {
	switch {
	case err == nil:
		return answered
	case errors.Is(err, ErrForeignData):
		return foreignData
	case c.callerSeen.Load() && errors.Is(err, c.caller.Err()):
		// From a store that never looked at its caller, this error would be a timeout of its own.
		return dropped
	}
	return failed
}

// wait returns the call's error, or the reason for which its caller waits no longer.
func (c *Call) wait() error {
	var tooLong <-chan time.Time // only for a probe, since any other call ends when its caller's time is up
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

// expire runs when the call's patience has run out. It ends the call, or looks again later if
// the shard has answered another call meanwhile.
func (c *Call) expire() {
	if c.ended.Load() {
		return
	}
	waited := time.Since(c.began)
	untilMaxWait, untilSilent := c.guard.MaxWait()-waited, c.patience-c.guard.silence(c.shard)
	// A probe runs on after its caller has left. Otherwise a shard that has moved further away
	// would never answer one in time.
	if c.probe {
		untilSilent = untilMaxWait
	}
	err := fmt.Errorf("no answer within %v", waited.Round(time.Millisecond))
	switch {
	case untilSilent <= 0:
		c.end(timedOut, err)
	case untilMaxWait <= 0:
		c.end(overloaded, err)
	default:
		time.AfterFunc(min(untilMaxWait, untilSilent), c.expire)
	}
}

// end gives err to the caller, and the outcome to the Guard. Only the first time counts.
func (c *Call) end(result outcome, err error) {
	if !c.ended.Swap(true) {
		c.err = err
		c.guard.record(c, result, err)
		c.cancel()
	}
}
