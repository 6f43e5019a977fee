package retryhttp

import (
	"context"
	"errors"
	"net/http"

	"github.com/retryquota/retryquota/internal/attemptctx"
	"github.com/retryquota/retryquota/retry"
)

// decide hands the attempt to the retryer, and returns what [retry.Call.Decide] does.
func (e *exchange) decide(call *retry.Call, payload *payload) (again bool, final error) {
	if e.failure != nil && e.ownCtx != nil {
		// A base that is a Transport too may have recorded a stop in the attempt's context. judge has
		// already read that from the response, so the retryer must not act on it as well.
		attemptctx.ForgetStops(e.ownCtx.ctx)
	}
	again, final = call.Decide(e.failure, e.replay(payload))

	// Only now may the attempt's context end. Any sooner, it would free the slot that a retry keeps.
	countsAsFailure := again || asStop(final) != nil // even a good response does, if it came too late
	switch {
	case e.resp == nil:
		e.discard()
	case countsAsFailure && e.onlyTimedOut():
		e.discard()
	case e.ownCtx != nil:
		e.ownCtx.noteDecided()
	}
	return again, final
}

// replay says when the request may be sent again.
func (e *exchange) replay(payload *payload) retry.Replay {
	if e.failure == nil {
		// The retryer may yet find that the response came too late. The server has acted all the same.
		if e.repeatable && payload.rewindable() {
			return retry.ReplaySafe
		}
		return retry.ReplayNever
	}
	bodyIsSaved := payload.saveForRetry() // this also keeps the failed attempt from reading on in a stream
	switch {
	case !bodyIsSaved:
		return retry.ReplayNever
	case e.repeatable:
		return retry.ReplaySafe
	case e.resp == nil:
		if e.sent == nil || e.delivery.neverArrived(e.req, e.err) {
			return retry.ReplaySafe
		}
	case redirected(e.req, e.resp):
		return retry.ReplayNever
	case isThrottle(e.resp):
		return retry.ReplaySafe
	}
	// The server may have acted. Only an error that is classed as a Throttle or a Conflict says otherwise.
	return retry.ReplayIfRejected
}

// onlyTimedOut reports whether the response of a failed attempt was good, except that AttemptTimeout
// cut it off. The caller does not get such a response, but does get a late 503.
func (e *exchange) onlyTimedOut() bool {
	if e.resp.StatusCode >= http.StatusBadRequest {
		return false
	}
	checkWasCutOff := e.isLate() && errors.Is(e.failure, context.DeadlineExceeded)
	return e.failure == nil || checkWasCutOff
}
