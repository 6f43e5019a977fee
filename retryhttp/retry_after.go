package retryhttp

import (
	"math"
	"net/http"
	"strings"
	"time"
)

// RetryAfter returns the wait that a Retry-After header asks for, in seconds or by
// a date. A date is measured from the Date header if there is one, so the two
// clocks need not agree. A wait too long for a Duration becomes the longest.
//
// It returns false if the header is missing, malformed, negative or in the past.
func RetryAfter(h http.Header) (time.Duration, bool) {
	value := strings.TrimSpace(h.Get("Retry-After"))
	if value == "" {
		return 0, false
	}
	// The standard has whole seconds only, but some servers send a fraction.
	if whole, fraction, _ := strings.Cut(value, "."); whole != "" && strings.Trim(whole+fraction, "0123456789") == "" {
		wait, err := time.ParseDuration(value + "s")
		if err != nil { // well formed, so it overflowed
			return math.MaxInt64, true
		}
		return wait, true
	}
	at, ok := parseDate(value)
	if !ok {
		return 0, false
	}
	now, ok := parseDate(h.Get("Date"))
	if !ok {
		now = time.Now()
	}
	return max(at.Sub(now), 0), !at.Before(now)
}

// parseDate reads an HTTP date, also with its zone spelled "UTC" or as an offset.
func parseDate(value string) (time.Time, bool) {
	t, err := http.ParseTime(strings.Replace(value, " UTC", " GMT", 1))
	if err != nil {
		t, err = time.Parse(time.RFC1123Z, value)
	}
	return t, err == nil
}
