package retryhttp_test

import (
	"math"
	"math/big"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retryhttp"
)

func TestRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // where it is midnight on 1 January 2000
		const invalid = -1
		for value, want := range map[string]time.Duration{
			"0": 0, "120": 2 * time.Minute, " 007 ": 7 * time.Second, "1.5": 1500 * time.Millisecond,
			"99223372037": math.MaxInt64, "-1": invalid, "1e3": invalid, "1.2.3": invalid, "5x": invalid, ".": invalid,
			"5m": 5 * time.Minute, "-5m": invalid,

			"946684809": 9 * time.Second, "946684809000": 9 * time.Second, "946684799": invalid,

			"Sat, 01 Jan 2000 00:00:09 GMT":    9 * time.Second,
			"Sat, 01 Jan 2000 00:00:09 UTC":    9 * time.Second,
			"Sat, 01 Jan 2000 01:00:09 +0100":  9 * time.Second,
			"Saturday, 01-Jan-00 00:00:09 GMT": 9 * time.Second,
			"Sat Jan  1 00:00:09 2000":         9 * time.Second,
			"2000-01-01T00:00:09Z":             9 * time.Second,
			"Fri, 31 Dec 9999 23:59:59 GMT":    math.MaxInt64,
			"Fri, 31 Dec 1999 23:59:59 GMT":    invalid,
		} {
			got, ok := retryhttp.RetryAfter(http.Header{"Retry-After": {value}, "Date": {"unreadable"}})
			if got != max(want, 0) || ok != (want != invalid) {
				t.Errorf("%q: got %v, %v, want %v", value, got, ok, want)
			}
		}
	})
}

// headers takes names and values in turn.
func headers(pairs ...string) http.Header {
	h := http.Header{}
	for i := 0; i < len(pairs); i += 2 {
		h.Set(pairs[i], pairs[i+1])
	}
	return h
}

const date, unixDate = "Fri, 15 Jan 2027 08:00:00 GMT", 1_800_000_000

// waitHeaders has the wait that each set of headers asks for, at date. 0 means none.
var waitHeaders = []struct {
	reason string
	header http.Header
	want   time.Duration
}{
	{"milliseconds come first", headers("Retry-After-Ms", "1500.5", "Retry-After", "9"), 1500500 * time.Microsecond},
	{"Azure's milliseconds", headers("X-Ms-Retry-After-Ms", "2500", "Retry-After", "9"), 2500 * time.Millisecond},
	{"a malformed header is passed over", headers("Retry-After-Ms", "NaN", "Retry-After", "9"), 9 * time.Second},
	{"a spent limit", headers("RateLimit-Reset", "7", "RateLimit-Remaining", "0"), 7 * time.Second},
	{"a spent limit, with X", headers("X-RateLimit-Reset", "7", "X-RateLimit-Remaining", "0.0"), 7 * time.Second},
	{"a reset comes last", headers("RateLimit-Reset", "7", "RateLimit-Remaining", "0", "Retry-After", "3"), 3 * time.Second},
	{"a limit that is not spent", headers("X-RateLimit-Reset", "7", "X-RateLimit-Remaining", "10"), 0},
	{"a reset alone", headers("RateLimit-Reset", "7"), 0},
	{"the other limit is spent", headers("RateLimit-Reset", "7", "X-RateLimit-Remaining", "0"), 0},
	{"a Unix time in a reset", headers("X-RateLimit-Reset", "1800000005", "X-RateLimit-Remaining", "0"), 5 * time.Second},
	{"a Unix time in Retry-After", headers("Retry-After", "1800000005.25"), 5250 * time.Millisecond},
	{"a Unix time in Retry-After-Ms", headers("Retry-After-Ms", "1800000005250"), 5250 * time.Millisecond},
	{"a Unix time in milliseconds", headers("X-RateLimit-Reset", "1800000005250", "X-RateLimit-Remaining", "0"), 5250 * time.Millisecond},
	{"a Unix time that has passed", headers("Retry-After", "1799999999"), 0},
	{"the IETF's header", headers("RateLimit", `"reads";r=0;t=40`), 40 * time.Second},
	{"the IETF's, with room", headers("RateLimit", `"reads";r=1;t=40`), 0},
	{"the IETF's, with several limits", headers("RateLimit", `"day";r=9;t=50, "min"; t=20; r=0;pk=:YQ==:,"sec";r=0;t=1`), 20 * time.Second},
	{"the IETF's, on two lines", http.Header{"Ratelimit": {`"day";r=9;t=50`, `"min";r=0;t=20`}}, 20 * time.Second},
	{"the IETF's, without a reset", headers("RateLimit", `"min";r=0, "day";r=9;t=50`), 0},
	{"an earlier draft", headers("RateLimit", "limit=10, remaining=0, reset=40"), 40 * time.Second},
	{"an earlier draft, with room", headers("RateLimit", "limit=10, remaining=3, reset=40"), 0},
	{"another spelling", headers("X-Rate-Limit-Reset", "1800000040", "X-Rate-Limit-Remaining", "0"), 40 * time.Second},
	{"a reset that says it is a wait", headers("X-RateLimit-Reset-After", "1.5", "X-RateLimit-Remaining", "0"), 1500 * time.Millisecond},
	{"a reset in milliseconds", headers("X-RateLimit-Reset-Ms", "1500", "X-RateLimit-Remaining", "0"), 1500 * time.Millisecond},
	{"a duration, for the limit that is spent", headers(
		"x-ratelimit-reset-tokens", "0m6.5s", "x-ratelimit-remaining-tokens", "0",
		"x-ratelimit-reset-requests", "50s", "x-ratelimit-remaining-requests", "7"), 6500 * time.Millisecond},
	{"the later of two in RFC 3339", headers(
		"anthropic-ratelimit-tokens-reset", "2027-01-15T08:00:30Z", "anthropic-ratelimit-tokens-remaining", "0",
		"anthropic-ratelimit-requests-reset", "2027-01-15T08:00:02Z", "anthropic-ratelimit-requests-remaining", "0"), 30 * time.Second},
}

func TestWaitHeaders(t *testing.T) {
	for _, tt := range waitHeaders {
		h := tt.header.Clone()
		h.Set("Date", date)
		if got, ok := retryhttp.RetryAfter(h); got != tt.want || ok != (tt.want > 0) {
			t.Errorf("%s: got %v, %v, want %v", tt.reason, got, ok, tt.want)
		}
	}
}

var waitNames = []string{"Retry-After", "RateLimit-Reset", "X-RateLimit-Reset", "Retry-After-Ms", "X-Ms-Retry-After-Ms"}

// addHostileValues seeds a fuzz test that takes an index of waitNames and two values.
func addHostileValues(f *testing.F) {
	rng := rand.New(rand.NewPCG(1, 2))
	parts := []string{
		"0", "1", "9", "92233720", "36", "99999", "18000000", strings.Repeat("9", 400), "-", "+", ".", ",", " ",
		"s", "e9", "Inf", "NaN", "0x1p4", "_", "\x00", "٣", "true", "false", date, "Mon, 01 Jan 0001 00:00:00 GMT",
	}
	for range 300 {
		var value strings.Builder
		for range rng.IntN(4) {
			value.WriteString(parts[rng.IntN(len(parts))])
		}
		f.Add(uint8(rng.IntN(len(waitNames))), value.String(), parts[rng.IntN(len(parts))])
	}
}

func FuzzRetryAfter(f *testing.F) {
	addHostileValues(f)
	digits := regexp.MustCompile(`^[0-9]+$`)
	f.Fuzz(func(t *testing.T, which uint8, value, other string) {
		name := waitNames[int(which)%len(waitNames)]
		h := headers(name, value, "Date", other, "RateLimit", "r="+other+";t="+value, "RateLimit-Remaining", "0", "X-RateLimit-Remaining", "0")
		switch got, ok := retryhttp.RetryAfter(h); {
		case got < 0:
			t.Fatalf("%q: the wait is %v", h, got)
		case !ok && got != 0:
			t.Fatalf("%q: got %v with false", h, got)
		case ok && strings.HasPrefix(value, "-"):
			t.Fatalf("%q: a negative value gave %v", h, got)
		}
		if !digits.MatchString(value) {
			return
		}
		h.Set("Date", date)
		h.Del("RateLimit")
		got, ok := retryhttp.RetryAfter(h)
		want := exactWait(value, strings.HasSuffix(name, "Ms"))
		if ok != (want >= 0) {
			t.Fatalf("%q: got %v, want the wait %v", h, ok, want)
		}
		if ok && (got-want).Abs() > time.Millisecond {
			t.Fatalf("%q: got %v, want %v", h, got, want)
		}
	})
}

// exactWait is the wait at date, by arithmetic that cannot overflow. It is negative for
// a time that has passed.
func exactWait(digits string, inMilliseconds bool) time.Duration {
	ms, _ := new(big.Int).SetString(digits, 10)
	if !inMilliseconds {
		ms.Mul(ms, big.NewInt(1000))
	}
	isUnixTime := ms.Cmp(big.NewInt(1e12)) > 0
	if ms.Cmp(big.NewInt(1e15)) > 0 {
		ms.Div(ms, big.NewInt(1000))
	}
	if isUnixTime {
		ms.Sub(ms, big.NewInt(unixDate*1000))
	}
	if ms.Cmp(big.NewInt(math.MaxInt64/1_000_000)) > 0 {
		return math.MaxInt64
	}
	return time.Duration(ms.Int64()) * time.Millisecond
}
