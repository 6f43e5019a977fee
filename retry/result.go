package retry

import (
	"context"
	"errors"
	"time"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/internal/hold"
	"github.com/retryquota/retryquota/internal/pause"
)

// A result is how an attempt ended. The zero value is a success.
type result struct {
	err error
	classify.Facts

	held time.Duration // before the attempt was sent
	took time.Duration // 0 unless it was measured

	cutShort bool // the caller's context ended the attempt, or leaves no time for another
	late     bool // AttemptTimeout or the call's deadline had passed when the attempt ended
	queued   bool // it timed out in a queue, so Adaptive limits its retry and the quota need not
	waived   bool // it is a throttle that costs nothing, under Adaptive
	local    bool // no request was sent, as when a cache in a smithy-go stack answers
}

// examine returns the result of an attempt that returned err, whatever the time.
func (o *StandardOptions) examine(err error) result {
	if err == nil {
		return result{}
	}
	return result{err: err, Facts: classify.Examine(err, func(err error) classify.Class { return classify.Class(o.Classify(err)) })}
}

func (res *result) class() Class { return Class(res.Class) }

// refusesRetry reports whether the server said not to retry a failure that is otherwise retried.
func (res *result) refusesRetry() bool { return res.Refused && res.class() != Fatal }

// needsHeaders reports whether res is retried only for want of its response's headers, which might
// show that retryhttp has stopped at it.
func (res *result) needsHeaders() bool {
	return res.Headerless && res.class() != Fatal && !res.Marked && !res.Progress
}

// giveUp makes res the failure of a layer beneath that has dealt with retries.
func (res *result) giveUp() { res.Class, res.GaveUp = classify.Fatal, true }

// A health is what a result says about the dependency.
type health int

const (
	healthy   health = iota // a first attempt deposits, and a retry is refunded
	unknown                 // a retry is refunded
	unhealthy               // a retry loses its cost
)

func (res *result) health() health {
	switch {
	case res.err == nil, res.Progress, res.waived, res.class() == Conflict:
		return healthy
	case res.class() != Fatal, res.GaveUp:
		return unhealthy
	case res.Answer == classify.BlamesRequest:
		return healthy
	case res.cutShort:
		return unhealthy
	}
	return unknown
}

// retriesFree reports whether a retry after res needs nothing from the quota.
func (res *result) retriesFree() bool { return res.queued || res.health() == healthy }

// verdict is what res shows the gate.
func (res *result) verdict() hold.Verdict {
	switch health := res.health(); {
	case health == unhealthy && res.class() != Fatal:
		return hold.Failed
	case health == unhealthy, res.waived, res.local:
		return hold.Void
	case health == unknown:
		return hold.Unclear
	}
	return hold.Up
}

// price returns the cost of a retry after res.
func (o *StandardOptions) price(res *result) uint {
	switch {
	case res.retriesFree():
		return 0
	case res.class() == Throttle:
		return o.ThrottlingRetryCost
	}
	return o.RetryCost
}

// judge is examine for an attempt under ctx and t, which may be nil. It allows for any time limit
// that has passed.
//
// The clock, not the context, says whether one has: some clients, gRPC among them, return their
// own error a moment before the context has noticed.
func (o *StandardOptions) judge(ctx context.Context, t *timeout, err error, isRetry bool) result {
	if err == nil && !t.cutsOffResults() {
		return result{}
	}
	now := time.Now()
	timedOut := t != nil && !now.Before(t.at)
	if err == nil {
		if !timedOut {
			return result{}
		}
		err = timeoutExpired(o.AttemptTimeout)
	}

	res := o.examine(err)
	expired := pause.Left(ctx, now) <= 0
	res.late = timedOut || expired
	switch {
	case ctx.Err() != nil || expired:
		res.endByCaller(ctx, isRetry)
	case timedOut && res.couldBeTimeout():
		res.makeRetryable()
		if t.cutsOffResults() { // clients report the timer as a cancellation, which it was not
			res.err = Mark(timeoutExpired(o.AttemptTimeout), res.class())
		}
	}
	return res
}

// makeRetryable makes res Transient if it is Fatal.
func (res *result) makeRetryable() {
	if res.class() == Fatal {
		res.Class = classify.Transient
	}
}

// endByCaller corrects the result of an attempt that ended after the caller's context did.
func (res *result) endByCaller(ctx context.Context, isRetry bool) {
	switch {
	case res.class() == Fatal && (res.Marked || res.GaveUp || res.Answer != classify.NoAnswer):
	case errors.Is(contextEnd(ctx).cause, res.err) || errors.Is(res.err, contextErr(ctx)):
		res.Class, res.cutShort = classify.Fatal, true // it may look like a timeout, but is the caller's own
	default:
		// An unknown error is returned as it is, except by a loop that has retried. Such a loop returns
		// an *Error, or an outer loop would mistake the error for its own timeout and retry too.
		res.cutShort = res.class() != Fatal || isRetry
	}
}

// couldBeTimeout reports whether a time limit that has passed explains res.
func (res *result) couldBeTimeout() bool {
	if inner, ok := res.Stop.(*Error); ok { //nolint:errorlint // Stop is the inner loop's error itself
		// An inner loop that has retried is not retried.
		return inner.Attempts <= 1 && (inner.Reason == Deadline || inner.Reason == Canceled)
	}
	return !res.Marked && !res.GaveUp && res.Answer == classify.NoAnswer
}

// newError returns the error of a call that has sent that many attempts, and ends after last.
func (o *StandardOptions) newError(why stop, last *result, sent int) *Error {
	return &Error{
		Reason: why.reason, Attempts: sent, Last: last.err, name: o.Name, cause: why.cause,
		suggestAdaptive: why.reason == QuotaExceeded && last.class() == Throttle && !o.Adaptive,
	}
}
