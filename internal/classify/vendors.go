package classify

import (
	"net/http"
	"reflect"
	"strings"
	"time"

	"github.com/retryquota/retryquota/internal/retryafter"
)

// A vendorRule completes a response with what one client's error says outside the status and the
// headers. It reads only fields and types, never the text of a message.
type vendorRule func(err error, r response) response

// vendorRuleFor returns the rule for errors of type t, whose full name is name. It is nil for most types.
func vendorRuleFor(t reflect.Type, name string) vendorRule {
	isGitHub := strings.HasPrefix(name, "github.com/google/go-github/") // the path has the major version
	switch {
	case isGitHub && strings.HasSuffix(name, ".AbuseRateLimitError"):
		return gitHubSecondaryLimit(t)
	case name == "google.golang.org/api/googleapi.Error":
		return googleAPI(t)
	case name == genAIError:
		return genAI(t)
	case findField(t, isInt, "ErrStatus", "Code") != nil:
		return kubernetes(t)
	}
	return waitFields(t)
}

const genAIError = "google.golang.org/genai.APIError"

// waitFields reads a wait from the fields that go-github has for it. Once that client has seen
// a limit used up, it makes errors without asking the server, and those have no headers.
func waitFields(t reflect.Type) vendorRule {
	retryAfter := findField(t, is[*time.Duration], "RetryAfter")
	reset := findField(t, is[time.Time], "Rate", "Reset", "Time")
	if retryAfter == nil && reset == nil {
		return nil
	}
	return func(err error, r response) response {
		if wait := valueOf[*time.Duration](retryAfter, err); wait != nil {
			r.wait = *wait
		} else if at := valueOf[time.Time](reset, err); !at.IsZero() {
			r.wait = time.Until(at)
		}
		return r
	}
}

// gitHubSecondaryLimit reads go-github's error for a burst of requests.
func gitHubSecondaryLimit(t reflect.Type) vendorRule {
	retryAfter := findField(t, is[*time.Duration], "RetryAfter")
	return func(err error, r response) response {
		r.class = Throttle
		wait := valueOf[*time.Duration](retryAfter, err)
		switch {
		case len(r.header) == 0 && wait != nil:
			r.wait = *wait // the client itself refuses requests for this long
		case !retryafter.Named(r.header):
			// GitHub's documentation asks for a minute. The field RetryAfter has the reset of the
			// hourly limit instead, although that limit is not used up.
			r.wait = time.Minute
		}
		return r
	}
}

// googleAPI knows the rate limits that Google's older APIs, such as Drive's, answer with a 403.
func googleAPI(t reflect.Type) vendorRule {
	items := findField(t, isSliceOfStructs, "Errors")
	return func(err error, r response) response {
		list := items.in(err)
		if r.status != http.StatusForbidden || !list.IsValid() {
			return r
		}
		for i := range list.Len() {
			switch list.Index(i).FieldByName("Reason").String() {
			case "rateLimitExceeded", "userRateLimitExceeded":
				r.class = Throttle
			}
		}
		return r
	}
}

// genAI reads the wait in a RetryInfo, since genai's error keeps no headers.
func genAI(t reflect.Type) vendorRule {
	details := findField(t, is[[]map[string]any], "Details")
	return func(err error, r response) response {
		for _, detail := range valueOf[[]map[string]any](details, err) {
			if detail["@type"] == "type.googleapis.com/google.rpc.RetryInfo" {
				delay, _ := detail["retryDelay"].(string)
				r.wait, _ = time.ParseDuration(delay) // a malformed wait is none
			}
		}
		return r
	}
}

// kubernetes reads the Status object in a StatusError.
func kubernetes(t reflect.Type) vendorRule {
	reason := findField(t, isString, "ErrStatus", "Reason")
	seconds := findField(t, isInt, "ErrStatus", "Details", "RetryAfterSeconds")
	return func(err error, r response) response {
		r.wait = time.Duration(intOf(seconds, err)) * time.Second
		// The other reason for a 409 is AlreadyExists, which no retry will mend.
		if r.status == http.StatusConflict && reason.in(err).String() == "Conflict" {
			r.class = Conflict
		}
		return r
	}
}
