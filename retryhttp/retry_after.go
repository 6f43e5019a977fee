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
//   - Retry-After, in seconds or as a date.
//   - RateLimit-Reset or X-RateLimit-Reset, likewise, if the matching Remaining is 0.
//
// More than 1e9 seconds is a Unix time, and more than 1e12 a Unix time in
// milliseconds. A time is measured from the Date header if there is one, so the two
// clocks need not agree. A wait too long for a Duration becomes the longest Duration.
//
// It returns false if each header is missing, malformed, negative or in the past.
func RetryAfter(h http.Header) (time.Duration, bool) { return retryafter.Read(h) }
