// Package retryafter reads the wait that the headers of an HTTP response ask for.
package retryafter

import (
	"iter"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Read returns the wait that h asks for, by the rules that retryhttp.RetryAfter states.
func Read(h http.Header) (time.Duration, bool) {
	for wait := range waitsIn(h) {
		if wait >= 0 {
			return wait, true
		}
	}
	return 0, false
}

// Named reports whether h asks for a wait, even one that is over already.
func Named(h http.Header) bool {
	for range waitsIn(h) {
		return true
	}
	return false
}

// IsHeader reports whether the header called name, in canonical form, can carry a wait.
func IsHeader(name string) bool {
	return slices.Contains(retryAfterHeaders[:], name) || name == rateLimitHeader || isReset(name)
}

// retryAfterHeaders is in order of precedence.
var retryAfterHeaders = [...]string{"Retry-After-Ms", "X-Ms-Retry-After-Ms", "Retry-After"}

// rateLimitHeader is from the IETF's draft. One value says both what remains of a limit, and when it is reset.
const rateLimitHeader = "Ratelimit"

func isReset(name string) bool { return strings.Contains(name, "-Reset") }

// waitsIn yields the waits in h, in order of precedence. One for a time that has passed is negative.
func waitsIn(h http.Header) iter.Seq[time.Duration] {
	return func(yield func(time.Duration) bool) {
		for _, name := range &retryAfterHeaders {
			if wait, ok := parseWait(h, name, h.Get(name)); ok && !yield(wait) {
				return
			}
		}
		if wait, ok := latestReset(h); ok {
			yield(wait)
		}
	}
}

// latestReset returns the wait until every limit that is used up has been reset.
func latestReset(h http.Header) (latest time.Duration, found bool) {
	consider := func(name, remaining, reset string) {
		if !isZero(remaining) {
			return
		}
		wait, ok := parseWait(h, name, reset)
		if !ok {
			return
		}
		if !found || wait > latest {
			latest, found = wait, true
		}
	}
	for name := range h {
		if isReset(name) {
			consider(name, h.Get(remainingOf(name)), h.Get(name))
		}
	}
	for _, line := range h[rateLimitHeader] {
		consider(rateLimitHeader, parameter(line, "remaining"), parameter(line, "reset")) // the form of the earlier drafts
		for limit := range strings.SplitSeq(line, ",") {
			consider(rateLimitHeader, parameter(limit, "r"), parameter(limit, "t"))
		}
	}
	return latest, found
}

// remainingOf returns the name of the header that goes with a reset header.
func remainingOf(reset string) string {
	reset = strings.TrimSuffix(strings.TrimSuffix(reset, "-Ms"), "-After")
	return strings.Replace(reset, "-Reset", "-Remaining", 1)
}

// parameter returns the value of key in a list such as "a=1, b=2; c=3".
func parameter(list, key string) string {
	for field := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || r == ';' }) {
		if name, value, _ := strings.Cut(field, "="); strings.EqualFold(strings.TrimSpace(name), key) {
			return value
		}
	}
	return ""
}

// parseWait reads a value from the header of h called name: a number, a duration or a date.
func parseWait(h http.Header, name, value string) (time.Duration, bool) {
	value = strings.TrimSpace(value)
	if value == "" || value[0] == '-' {
		return 0, false
	}
	if seconds, ok := parseNumber(value); ok {
		if strings.HasSuffix(name, "-Ms") {
			seconds /= 1000
		}
		return fromNumber(seconds, sentAt(h)), true
	}
	if wait, err := time.ParseDuration(value); err == nil {
		return wait, true
	}
	at, ok := parseDate(value)
	return at.Sub(sentAt(h)), ok
}

// fromNumber tells by its size whether a number is a wait, a Unix time, or a Unix time in milliseconds.
func fromNumber(seconds float64, now time.Time) time.Duration {
	// Up to 1e9, a Unix time of 2001, a number is a wait. So 999999999 means "not for a very long
	// time", and not a moment in the past that invites a retry at once.
	//
	// Under testing/synctest it is the year 2000. There the bound is lower, or a test's server that
	// sends time.Now().Unix()+60 would ask for a wait of 30 years.
	earliestTime := 1e9
	if now.Year() == 2000 {
		earliestTime = 9e8
	}
	switch {
	case seconds <= earliestTime: // a wait
		return time.Duration(math.Round(seconds * float64(time.Second)))
	case seconds <= earliestTime*1000: // a Unix time
		return time.UnixMilli(int64(math.Round(seconds * 1000))).Sub(now)
	case seconds <= 1e15: // a Unix time in milliseconds
		return time.UnixMilli(int64(seconds)).Sub(now)
	}
	return math.MaxInt64
}

// sentAt returns the time by the server's clock, if h tells it.
func sentAt(h http.Header) time.Time {
	if date := h.Get("Date"); date != "" {
		if at, ok := parseDate(date); ok {
			return at
		}
	}
	return time.Now()
}

// parseNumber reads a decimal number without a sign or an exponent.
// The standards have whole numbers only, but some servers
// send a fraction.
func parseNumber(value string) (float64, bool) {
	whole, fraction, _ := strings.Cut(value, ".")
	if whole == "" || strings.Trim(whole+fraction, "0123456789") != "" {
		return 0, false
	}
	number, _ := strconv.ParseFloat(value, 64) // it is well formed, and an overflow gives +Inf
	return number, true
}

func isZero(value string) bool {
	number, ok := parseNumber(strings.TrimSpace(value))
	return ok && number == 0
}

// parseDate reads an HTTP date, also with its zone spelled "UTC" or as an offset, and
// an RFC 3339 time.
func parseDate(value string) (time.Time, bool) {
	t, err := http.ParseTime(strings.Replace(value, " UTC", " GMT", 1))
	if err != nil {
		t, err = time.Parse(time.RFC1123Z, value)
	}
	if err != nil {
		t, err = time.Parse(time.RFC3339, value)
	}
	return t, err == nil
}
