// Package retryafter reads the wait that the headers of an HTTP response ask for.
package retryafter

import (
	"iter"
	"math"
	"net/http"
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
	for _, header := range &waitHeaders {
		if header.name == name {
			return true
		}
	}
	return false
}

// waitHeaders is in order of precedence.
var waitHeaders = [...]struct {
	name, remaining string
	unit            time.Duration
}{
	{"Retry-After-Ms", "", time.Millisecond},
	{"X-Ms-Retry-After-Ms", "", time.Millisecond},
	{"Retry-After", "", time.Second},
	{"Ratelimit-Reset", "Ratelimit-Remaining", time.Second},
	{"X-Ratelimit-Reset", "X-Ratelimit-Remaining", time.Second},
}

// waitsIn yields each wait in h. One for a time that has passed is negative.
func waitsIn(h http.Header) iter.Seq[time.Duration] {
	return func(yield func(time.Duration) bool) {
		for _, header := range &waitHeaders {
			value := strings.TrimSpace(h.Get(header.name))
			if value == "" || header.remaining != "" && !isZero(h.Get(header.remaining)) {
				continue
			}
			if wait, ok := parseWait(value, header.unit, h.Get("Date")); ok && !yield(wait) {
				return
			}
		}
	}
}

// parseWait reads a number of units, a Unix time or a date. The last two are measured
// from date.
func parseWait(value string, unit time.Duration, date string) (time.Duration, bool) {
	number, isNumber := parseNumber(value)
	if !isNumber {
		at, ok := parseDate(value)
		if !ok {
			return 0, false
		}
		return until(at, date), true
	}
	switch seconds := number * unit.Seconds(); {
	case seconds <= 1e9:
		return time.Duration(math.Round(number * float64(unit))), true
	case seconds <= 1e12:
		return until(time.UnixMilli(int64(math.Round(seconds*1000))), date), true
	case seconds <= 1e15:
		return until(time.UnixMilli(int64(seconds)), date), true
	}
	return math.MaxInt64, true
}

func until(at time.Time, date string) time.Duration {
	now, ok := parseDate(date)
	if !ok {
		now = time.Now()
	}
	return at.Sub(now)
}

// parseNumber reads digits. The standards have whole numbers only, but some servers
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
