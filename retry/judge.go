package retry

import (
	"context"
	"errors"
	"time"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/internal/pause"
)

// This file turns an attempt's error into a result. Package classify reads the error itself. What
// it cannot know is whether a time limit has passed, and whether retryhttp has stopped beneath.

// examine returns the result of an attempt that returned err, going by err alone.
func (o *StandardOptions) examine(err error) result {
	if err == nil {
		return result{}
	}
	custom := func(err error) classify.Class { return classify.Class(o.Classify(err)) }
	return result{err: err, Facts: classify.Examine(err, custom)}
}

// judge returns the result of the attempt that has just returned err, and frees its timeout.
func (c *Call) judge(err error) (res result) {
	a := &c.attempt
	timeout := a.timeout
	a.setTimeout(nil)

	if err != nil || timeout.cutsOffResults() {
		res = c.judgeByClock(err, timeout)
	}
	res.took = a.elapsed()
	if res.mayHideStop() && a.httpStoppedAt(res.Status) {
		res.Class, res.GaveUp = classify.Fatal, true
	}
	return res
}

// judgeByClock is examine, corrected for any time limit that has passed. t may be nil.
//
// The clock, not the context, says whether one has passed: some clients, gRPC among them, return their
// own error a moment before the context has noticed.
func (c *Call) judgeByClock(err error, t *timeout) result {
	o, now := &c.r.opts, time.Now()
	timedOut := t != nil && !now.Before(t.at)
	if err == nil {
		if !timedOut {
			return result{}
		}
		err = timeoutExpired(o.AttemptTimeout) // the timer has cut off the stream that the caller would get
	}

	res := o.examine(err)
	pastDeadline := pause.Left(c.ctx, now) <= 0
	res.late = timedOut || pastDeadline
	switch {
	case c.ctx.Err() != nil || pastDeadline:
		res.endByCaller(c.ctx, c.sent > 0)
	case timedOut && res.couldBeTimeout():
		res.makeRetryable()
		if t.cutsOffResults() { // clients report the timer as a cancellation, which it was not
			res.err = Mark(timeoutExpired(o.AttemptTimeout), res.class())
		}
	}
	return res
}

// endByCaller corrects the result of an attempt that ended after the caller's context did.
func (res *result) endByCaller(ctx context.Context, isRetry bool) {
	isContextsError := errors.Is(contextEnd(ctx).cause, res.err) || errors.Is(res.err, contextErr(ctx))
	switch {
	case res.class() == Fatal && res.hasKnownCause():
		// It would have ended the call anyway.
	case isContextsError:
		res.Class, res.cutShort = classify.Fatal, true // it may look like a timeout, but is the caller's own
	default:
		// An unknown error is returned as it is, except by a loop that has retried. Such a loop returns
		// an *Error, or an outer loop would mistake the error for its own timeout and retry too.
		res.cutShort = res.class() != Fatal || isRetry
	}
}

// hasKnownCause reports whether a mark, an inner loop or the dependency's own answer explains the error.
func (res *result) hasKnownCause() bool {
	if res.Marked || res.GaveUp {
		return true
	}
	return res.Answer != classify.NoAnswer
}

// couldBeTimeout reports whether a time limit that has passed explains res.
func (res *result) couldBeTimeout() bool {
	inner, ok := res.Stop.(*Error) //nolint:errorlint // Stop is the inner loop's error itself
	if !ok {
		return !res.hasKnownCause()
	}
	endedByContext := inner.Reason == Deadline || inner.Reason == Canceled
	return endedByContext && inner.Attempts <= 1 // an inner loop that has retried is not retried
}

// mayHideStop reports whether res would be retried only because its error has lost the response's
// headers, which might show that retryhttp has stopped at it.
func (res *result) mayHideStop() bool {
	if res.Marked || res.Progress { // the op wants a retry in any case
		return false
	}
	return res.Headerless && res.class() != Fatal
}
