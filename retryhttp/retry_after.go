package retryhttp

import (
	"net/http"
	"time"

	"github.com/retryquota/retryquota/internal/retryafter"
)

// RetryAfter returns the wait that a response's headers ask for. It takes the first
// of these that holds one:
//
//   - Retry-After-Ms or X-Ms-Retry-After-Ms, in milliseconds.
//   - Retry-After.
//   - The latest reset of a rate limit that is used up. That is any header with "Reset" in
//     its name whose partner with "Remaining" is 0, such as X-RateLimit-Reset or
//     X-RateLimit-Reset-Tokens. It is also the RateLimit header, in the form
//     `"reads";r=0;t=40` or `remaining=0, reset=40`.
//
// A value is a number of seconds, a duration such as "6m0s", an HTTP date or an RFC 3339 time.
// More than 1e9 seconds is a Unix time, and more than 1e12 a Unix time in milliseconds; so
// are the times of 2000, under testing/synctest. A time is measured from the Date header if
// there is one, so the two clocks need not agree. A number too large for a Duration becomes
// the longest Duration.
//
// It returns false if each header is missing, malformed, negative or in the past.
func RetryAfter(h http.Header) (time.Duration, bool) { return retryafter.Read(h) }
