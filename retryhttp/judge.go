package retryhttp

import (
	"net/http"

	"github.com/retryquota/retryquota/retry"
)

// judge returns the failure that e stands for, or nil if its response is accepted.
// A nil check stands for [Check].
func (e *exchange) judge(check func(*http.Response) error, payload *payload) error {
	if e.err != nil {
		if payload.failed() {
			e.err = retry.Mark(e.err, retry.Fatal) // also for a loop around this one
			return e.err
		}
		return &transportError{e.err}
	}
	// The base may be a Transport too, and may have spent the retries already.
	if inner := stopAt(e.resp); inner != nil && inner.Reason != retry.NotReplayable {
		return inner
	}
	if err := e.runCheck(check); err != nil {
		return reject(e.resp, err)
	}
	// The retryer takes a late success for a timeout, but a late 400 is still the answer.
	if e.resp.StatusCode >= http.StatusBadRequest && e.isLate() {
		return &statusError{answer: answerOf(e.resp)}
	}
	return nil
}

// runCheck calls check. It lets check read the start of the body, and see the request as it was sent.
func (e *exchange) runCheck(check func(*http.Response) error) error {
	resp := e.resp
	if check == nil {
		return Check(resp) // which needs neither
	}
	wrapperMayHaveChangedIt := e.sent.URL != e.req.URL // only a wrapper is given a URL of its own
	if resp.Request == e.req && wrapperMayHaveChangedIt {
		// check may make a request under this context, so it gets the caller's, without the attempt's traces.
		resp.Request = e.sent.WithContext(e.req.Context())
		defer func() { resp.Request = e.req }()
	}
	e.body = keepBody(resp)
	return checkWithPreview(check, resp, e.body)
}
