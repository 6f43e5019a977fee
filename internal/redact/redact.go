// Package redact keeps the secrets that URLs carry out of errors and logs.
package redact

import (
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

const malformed = "(malformed URL)"

// urlInText leaves out the punctuation that a sentence may put after a URL.
var urlInText = regexp.MustCompile(`[a-zA-Z][a-zA-Z0-9+.-]*://[^\s"]*[^\s":;,.)]`)

// Error returns err's text, without the user, query and fragment of any URL in it.
func Error(err error) string {
	text := scrub(err.Error(), err)
	if !strings.Contains(text, "://") {
		return text
	}
	return urlInText.ReplaceAllStringFunc(text, bare)
}

// scrub cleans the URLs that *url.Errors name, which need not look like URLs.
func scrub(text string, err error) string {
	if e, ok := err.(*url.Error); ok && e != nil {
		if e.Op == "parse" { // the complaint quotes a part of the URL, perhaps of its password
			return strings.ReplaceAll(text, e.Error(), "parse "+malformed)
		}
		text = strings.ReplaceAll(text, strconv.Quote(e.URL), strconv.Quote(bare(e.URL)))
	}
	switch e := err.(type) {
	case interface{ Unwrap() error }:
		return scrub(text, e.Unwrap())
	case interface{ Unwrap() []error }:
		for _, inner := range e.Unwrap() {
			text = scrub(text, inner)
		}
	}
	return text
}

func bare(rawURL string) string {
	u, err := url.Parse(rawURL)
	if err != nil {
		return malformed
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}).String()
}
