// Package redact keeps the secrets that URLs carry out of errors and logs.
package redact

import (
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

const (
	malformed = "(malformed URL)"

	// punctuation is what a sentence, a list or a quotation may put after a URL.
	punctuation = `.,:;|)]}>"'\` + "`"
)

var (
	// In JSON, a slash may be escaped.
	scheme  = regexp.MustCompile(`[a-zA-Z][a-zA-Z0-9+.-]*:\\?/\\?/`)
	slashes = regexp.MustCompile(`:\\?/\\?/`)

	// Some databases put their parameters after a semicolon.
	query = regexp.MustCompile(`[?#]|;\w+=`)

	// hostAndPort does not match a user and the start of a password, which is what
	// stands in a host's place when the password holds a slash or a question mark.
	hostAndPort = regexp.MustCompile(`^(\[[^\]]*\]?|[^:\s,"'\\]*)(:\d+)?:?($|[\s,;|)\]}>"'\\])`)

	// complaint is the part of url.Parse's error that quotes a piece of the URL.
	complaint = regexp.MustCompile(`^ invalid (port|URL escape|character) "(\\.|[^"\\])*"( after host| in host name)?`)
)

// Error returns err's text, without the user, query and fragment of any URL in it.
// Where the end of a URL is in doubt, it hides too much rather than too little.
func Error(err error) string {
	text := err.Error()
	if pairs := namedURLs(nil, err); len(pairs) > 0 {
		text = strings.NewReplacer(pairs...).Replace(text)
	}
	if !strings.Contains(text, "/") {
		return text
	}
	return cleanText(text)
}

// namedURLs appends the old and the new text of each URL that a *url.Error in err's
// tree names. Such a URL may be too malformed for cleanText to find.
func namedURLs(pairs []string, err error) []string {
	if e, ok := err.(*url.Error); ok && e != nil {
		if e.Op == "parse" { // the complaint quotes a part of the URL, perhaps of its password
			return append(pairs, e.Error(), "parse "+malformed)
		}
		if clean := cleanParsed(e.URL); clean != e.URL {
			pairs = append(pairs, strconv.Quote(e.URL), strconv.Quote(clean))
		}
	}
	switch e := err.(type) {
	case interface{ Unwrap() error }:
		return namedURLs(pairs, e.Unwrap())
	case interface{ Unwrap() []error }:
		for _, inner := range e.Unwrap() {
			pairs = namedURLs(pairs, inner)
		}
	}
	return pairs
}

func cleanParsed(rawURL string) string {
	u, err := url.Parse(rawURL)
	if err != nil {
		return malformed
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}).String()
}

// cleanText cleans everything in text that looks like a URL.
func cleanText(text string) string {
	var out strings.Builder
	for {
		found := scheme.FindStringIndex(text)
		if found == nil {
			return out.String() + text
		}
		before, rest := text[:found[0]], text[found[0]:]
		span := rest[:spanLength(rest, closingQuote(before))]
		urls := strings.TrimRight(span, punctuation)
		out.WriteString(before)
		out.WriteString(cleanList(urls))
		out.WriteString(span[len(urls):])
		text = rest[len(span):]
		text = text[len(complaint.FindString(text)):]
	}
}

// closingQuote returns the matching closing quote if text ends in an opening one, and otherwise 0.
func closingQuote(text string) byte {
	if text == "" {
		return 0
	}
	switch last := text[len(text)-1]; last {
	case '"', '\'', '`':
		return last
	case '<':
		return '>'
	}
	return 0
}

// spanLength measures the URL, or list of URLs, that text starts with. It ends with the
// line, or at a space outside quotes and brackets: a query may hold unescaped JSON.
func spanLength(text string, quote byte) int {
	brackets := 0
	for i := 0; i < len(text); i++ {
		c := text[i]
		enclosed := quote != 0 || brackets > 0
		isQuote := c == '"' || c == '\''
		switch {
		case c == '\n', c <= ' ' && !enclosed:
			return i
		case c == '\\' && quote != 0:
			i++ // the next character is escaped
		case c == '{', c == '[', c == '(':
			brackets++
		case c == '}', c == ']', c == ')':
			brackets = max(brackets-1, 0)
		case brackets > 0: // quotes are not counted there
		case c == quote:
			quote = 0
		case isQuote && !enclosed:
			if text[i-1] == '=' { // it opens a parameter's value; any other may close a quotation around the URL
				quote = c
			}
		}
	}
	return len(text)
}

// cleanList cleans one URL, or several with no space between them. All that follows
// the first query goes with it, since a query may itself hold a URL.
func cleanList(urls string) string {
	if found := query.FindStringIndex(urls); found != nil {
		urls = urls[:found[0]]
	}
	parts := slashes.Split(urls, -1)
	for i := 1; i < len(parts); i++ {
		authority, _, _ := strings.Cut(parts[i], "/")
		host := authority[strings.LastIndexByte(authority, '@')+1:]
		if !hostAndPort.MatchString(host) || strings.HasSuffix(host, ":") {
			return malformed
		}
		parts[i] = parts[i][len(authority)-len(host):]
	}
	return strings.Join(parts, "://")
}
