package retryhttp

import (
	"net/http"

	"github.com/retryquota/retryquota/retry"
)

// Options configures a [Transport]. Its functions are called concurrently, and must not
// change the request.
type Options struct {
	// Key names the quota that a request uses. If Key is nil or returns "", that is
	// the host: in lower case, with a port unless that is the scheme's default.
	Key func(*http.Request) string

	// Retryer makes the retryer of a key, when the key is first seen. If Retryer is
	// nil or returns nil, the key gets retry's defaults. A retryer without a Name is
	// given the key as its name.
	Retryer func(key string) *retry.Standard

	// Check judges each response, and accepts it by returning nil. The default, also
	// for nil, is [Check]. The retryer classes the error like any other, so use
	// [retry.Mark] or [retry.After] to have it retried. A wait in the headers applies unless the
	// error has its own. "X-Should-Retry: false" always applies.
	//
	// The error replaces the default verdict. To keep the default's retry, wrap the error of [Check]
	// with %w. An error of an unknown type is classed by its text, unless the status blames the request,
	// so mark an error that quotes the server. [retry.Throttle] and [retry.Conflict] say that the server
	// did not act, and let even a POST be sent again. An accepted response is a success for the quota.
	//
	// Check may read the first 64 KiB of the body, and the caller still gets all of
	// it, unless AttemptTimeout passes meanwhile. When retries stop, the caller gets
	// the response and not Check's error.
	//
	// The response's Request is the one that was sent, with any headers that the base has added.
	Check func(*http.Response) error

	// Idempotent, if set, vouches that more requests are safe to repeat, such as the
	// POSTs of a search. It is not asked about those that are idempotent already.
	Idempotent func(*http.Request) bool

	// Admit, if set, is asked before each attempt. An error ends the call and refunds
	// a retry, and no outer retry loop retries it.
	Admit func(*http.Request) error
}
