package retryhttp

import (
	"maps"
	"net/http"

	"github.com/retryquota/retryquota/internal/attemptctx"
	"github.com/retryquota/retryquota/retry"
)

// conclude returns what the caller gets when e is the last attempt, and final is the call's error.
// If retries have stopped, it tells the layers above, so that they do not retry as well.
func (e *exchange) conclude(final error) (*http.Response, error) {
	e.body.wait()
	ctx, stop := e.req.Context(), asStop(final)
	quotaRefused := stop != nil && stop.Reason == retry.QuotaExceeded
	hadItsRetries := e.number > 1 || quotaRefused
	if e.resp != nil && hadItsRetries {
		discourageSDK(e.req, e.resp)
	}
	if stop == nil { // a success, or a failure that is not of a kind to retry
		return e.resp, e.err
	}

	stoppedForContext := stop.Reason == retry.Canceled || stop.Reason == retry.Deadline
	if stoppedForContext && ctx.Err() != nil {
		return nil, stop
	}
	if e.resp == nil {
		// An outer loop may not get to see stop, since the RPC library connect-go drops an error that wraps io.EOF.
		const noStatus = 0
		attemptctx.NoteStop(ctx, noStatus)
		return nil, stop
	}
	attemptctx.NoteStop(ctx, e.resp.StatusCode) // for an outer loop
	attachStop(ctx, e.resp, stop)               // for Stopped
	noteAdvice(ctx, e.resp.Header)              // for Handler
	return e.resp, nil
}

// discourageSDK keeps the SDKs of OpenAI and Anthropic, which are known by their header, from
// retrying a failure that has had its retries here. Otherwise the two loops would multiply.
func discourageSDK(req *http.Request, resp *http.Response) {
	if resp.StatusCode >= http.StatusBadRequest && req.Header.Get("X-Stainless-Retry-Count") != "" {
		header := http.Header{} // a stub's may be nil, or shared
		maps.Copy(header, resp.Header)
		header.Set(shouldRetryHeader, "false")
		resp.Header = header
	}
}

// asStop returns final if it is a stop, and otherwise nil.
func asStop(final error) *retry.Error {
	stop, _ := final.(*retry.Error) //nolint:errorlint // a wrapped one is a Fatal failure, not this call's stop
	return stop
}
