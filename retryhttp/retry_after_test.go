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
			"9223372037": math.MaxInt64, "-1": invalid, "1e3": invalid, "1.2.3": invalid, "5m": invalid, ".": invalid,

			"Sat, 01 Jan 2000 00:00:09 GMT":    9 * time.Second,
			"Sat, 01 Jan 2000 00:00:09 UTC":    9 * time.Second,
			"Sat, 01 Jan 2000 01:00:09 +0100":  9 * time.Second,
			"Saturday, 01-Jan-00 00:00:09 GMT": 9 * time.Second,
			"Sat Jan  1 00:00:09 2000":         9 * time.Second,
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

func FuzzRetryAfter(f *testing.F) {
	rng := rand.New(rand.NewPCG(1, 2))
	parts := []string{"0", "1", "9", "92233720", "36", "99999", "-", "+", ".", " ", "s", "\x00", "٣", "Fri, 01 Jan 2027 00:00:02 GMT"}
	for range 500 {
		var value strings.Builder
		for range rng.IntN(5) {
			value.WriteString(parts[rng.IntN(len(parts))])
		}
		f.Add(value.String(), parts[rng.IntN(len(parts))])
	}
	digits := regexp.MustCompile(`^[0-9]+$`)
	f.Fuzz(func(t *testing.T, value, date string) {
		got, ok := retryhttp.RetryAfter(http.Header{"Retry-After": {value}, "Date": {date}})
		if got < 0 || !ok && got != 0 || ok && strings.HasPrefix(value, "-") {
			t.Fatalf("%q: got %v, %v", value, got, ok)
		}
		if digits.MatchString(value) {
			want, _ := new(big.Int).SetString(value, 10)
			if want.Mul(want, big.NewInt(1e9)); !want.IsInt64() {
				want.SetInt64(math.MaxInt64)
			}
			if !ok || int64(got) != want.Int64() {
				t.Fatalf("%q: got %d, %v, want %v", value, got, ok, want)
			}
		}
	})
}
