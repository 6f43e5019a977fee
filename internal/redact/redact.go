// Package redact keeps the secrets that URLs carry out of errors and logs.
package redact

import (
	"net/url"
	"strconv"
	"strings"
)

// Error returns err's text, without the user, query and fragment of any URL that
// a *url.Error in its tree names.
func Error(err error) string {
	return scrub(err.Error(), err)
}

func scrub(text string, err error) string {
	if e, ok := err.(*url.Error); ok && e != nil {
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
		return "(malformed URL)"
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}).String()
}
