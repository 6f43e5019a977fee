package redact

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"runtime"
	"strconv"
	"strings"
	"testing"
)

func TestError(t *testing.T) {
	_, unparsable := url.Parse("http://ann:s3cret/x@a.test/") //nolint:staticcheck // malformed on purpose
	for want, err := range map[string]error{
		`no URL here: EOF`:                        fmt.Errorf("no URL here: %w", io.EOF),
		`Get "https://a.test/@ann/a%2Fb": EOF`:    &url.Error{Op: "Get", URL: "https://ann:***@a.test/@ann/a%2Fb?q=a s3cret#s3cret", Err: io.EOF},
		`Get "/path": EOF`:                        &url.Error{Op: "Get", URL: "/path?token=s3cret", Err: io.EOF},
		`fetching http://a.test/a: EOF`:           errors.New("fetching http://ann:s3cret@a.test/a?token=s3cret: EOF"),
		`(redis://a.test:1, wss://b.test) failed`: errors.New("(redis://:s3cret@a.test:1, wss://b.test?s3cret) failed"),
		"EOF\nconfig: parse (malformed URL)":      errors.Join(io.EOF, fmt.Errorf("config: %w", unparsable)),
		`cannot reach (malformed URL), giving up`: errors.New("cannot reach http://ann:s3cret/x@a.test, giving up"),
	} {
		if got := Error(err); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestURLsInText(t *testing.T) {
	_, unparsable := url.Parse("http://ann:s3cret/x@a.test/") //nolint:staticcheck // malformed on purpose
	for text, want := range map[string]string{
		`nats://u:s3cret@a:1,nats://u:s3cret@b:1`:        `nats://a:1,nats://b:1`,
		`["amqp://u:s3cret@a:1","amqp://u:s3cret@b"]`:    `["amqp://a:1","amqp://b"]`,
		`mongodb://u:s3cret@a:1,b:2/db?k=s3cret is down`: `mongodb://a:1,b:2/db is down`,
		`https://a/q?f={"a":1}&key=s3cret: EOF`:          `https://a/q: EOF`,
		`https://a/q?f={"a": "b c"}&key=s3cret: EOF`:     `https://a/q: EOF`,
		`https://a/q?f="b c"&key=s3cret: EOF`:            `https://a/q: EOF`,
		`Get "https://a/?q=\"a\" s3cret": EOF`:           `Get "https://a/": EOF`,
		`https://a/?next=https://b/s3cret&key=s3cret`:    `https://a/`,
		`https://proxy/https://u:s3cret@a/x`:             `https://proxy/https://a/x`,
		`{"url":"https:\/\/u:s3cret@a\/x?s3cret"}`:       `{"url":"https://a\/x"}`,
		`jdbc:sqlserver://a:1;password=s3cret`:           `jdbc:sqlserver://a:1`,
		`'postgres://u:my s3cret@a/db' failed`:           `'postgres://a/db' failed`,
		`redis://:/s3cret@a:1`:                           malformed,
		`redis://u:s3cret?x@a:1`:                         malformed,
		unparsable.Error():                               `parse "(malformed URL)":`,
		`see http://[::1]:80/a, http://[::1] or ws://b.`: `see http://[::1]:80/a, http://[::1] or ws://b.`,
		`open file:///tmp/a@b: is it there? a/b`:         `open file:///tmp/a@b: is it there? a/b`,
	} {
		if got := Error(errors.New(text)); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestHoweverListedOrQuoted(t *testing.T) {
	urls := []string{
		`nats://u:s3cret@a:1`, `x://s3cret@a`, `x://u:s3cret"'s3cret@[::1]:1/p`, `x://u:s3cret,s3cret@a`, `x://u:s3cret#s3cret@a`,
		`https://a/q?f={"a":[1, 2]}&key=s3cret`, `https://a#s3cret`, `https://a/?q=')&key=s3cret`, `http://a/plain`,
	}
	for _, format := range []string{"%s", "%q", `"%s"`, "'%s'", "`%s`", "<%s>", "(%s)", "[%s]", "url=%s", `{"url":%q}`} {
		for _, separator := range []string{"", ",", ", ", ";", "|", " ", "\t", "\n"} {
			for _, first := range urls {
				for _, second := range urls {
					text := fmt.Sprintf(format+separator+format, first, second)
					if got := Error(errors.New(text)); strings.Contains(got, "s3cret") {
						t.Errorf("%s became %s", text, got)
					}
				}
			}
		}
	}
}

func joined(n int) error {
	errs := make([]error, n)
	for i := range errs {
		errs[i] = &url.Error{Op: "Get", URL: "https://a.test/" + strconv.Itoa(i) + "?key=s3cret", Err: io.EOF}
	}
	return errors.Join(errs...)
}

// Each pass over the text copies it, so the bytes allocated stand for the time.
func TestWorkIsLinear(t *testing.T) {
	allocated := func(n int) uint64 {
		var before, after runtime.MemStats
		err := joined(n)
		runtime.ReadMemStats(&before)
		text := Error(err)
		runtime.ReadMemStats(&after)
		if strings.Contains(text, "s3cret") || strings.Count(text, "a.test") != n {
			t.Fatalf("got %.200s", text)
		}
		return after.TotalAlloc - before.TotalAlloc
	}
	if small, large := allocated(200), allocated(2000); large > 30*small {
		t.Errorf("%d bytes for 200 errors, and %d for 2,000", small, large)
	}
}

func BenchmarkJoined(b *testing.B) {
	for _, n := range []int{1, 1000, 10_000} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			err := joined(n)
			for b.Loop() {
				Error(err)
			}
		})
	}
}
