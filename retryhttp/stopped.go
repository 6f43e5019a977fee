package retryhttp

import (
	"context"
	"net/http"

	"github.com/retryquota/retryquota/retry"
)

// Stopped returns the *retry.Error that says why retries stopped at resp. It returns
// nil if they did not: resp is a success, or not of a kind that is retried.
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

func noteStop(req *http.Request, resp *http.Response, stop *retry.Error) {
	resp.Request = req.WithContext(context.WithValue(req.Context(), stopKey{}, stopNote{resp, stop}))
}

func stopAt(resp *http.Response) *retry.Error {
	if resp != nil && resp.Request != nil {
		if note, ok := resp.Request.Context().Value(stopKey{}).(stopNote); ok && note.resp == resp {
			return note.stop
		}
	}
	return nil
}
