package retryhttp

import (
	"context"
	"net/http"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/retry"
)

// Stopped returns the *retry.Error that says why retries stopped at resp. It returns
// nil if they did not: resp is a success, or not of a kind that is retried.
//
// An op under [retry.Do] should return this error, so that Do does not retry as well. The error
// that an API's client makes of resp has that effect too; see [retry.Do]. For that, resp's
// Header has the key "Retryquota-Stopped" with a nil value, which net/http never sends or receives.
func Stopped(resp *http.Response) error {
	if stop := stopAt(resp); stop != nil {
		return stop
	}
	return nil
}

// A stopNote travels in the context of a response's Request, since http.Client may replace
// its Body. It names the response, because a later request may inherit that context.
type stopNote struct {
	resp *http.Response
	stop *retry.Error
}

type stopKey struct{}

// attachStop records in resp that retries have stopped at it. ctx is the caller's.
func attachStop(ctx context.Context, resp *http.Response, stop *retry.Error) {
	classify.NoteStop(resp)
	resp.Request = resp.Request.WithContext(context.WithValue(ctx, stopKey{}, stopNote{resp, stop}))
}

// stopAt returns the stop that attachStop has recorded in resp, or nil.
func stopAt(resp *http.Response) *retry.Error {
	if resp == nil || resp.Request == nil {
		return nil
	}
	note, ok := resp.Request.Context().Value(stopKey{}).(stopNote)
	if !ok || note.resp != resp {
		return nil
	}
	return note.stop
}
