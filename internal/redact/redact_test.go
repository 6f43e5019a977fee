package redact

import (
	"errors"
	"fmt"
	"io"
	"net/url"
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
