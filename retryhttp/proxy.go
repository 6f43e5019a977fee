package retryhttp

import (
	"errors"
	"net/http"
	"reflect"
	"regexp"
)

var (
	plainErrorType = reflect.TypeOf(errors.New(""))

	// netHTTPText matches net/http's own plain errors, which name a package or quote a value.
	netHTTPText = regexp.MustCompile(`^[a-z0-9/]+: |"|EOF$`)

	// finalWording matches how proxies word the statuses that no retry can change.
	finalWording = regexp.MustCompile(`(?i)forbid|denied|block|auth|allowed|policy|required|bad request|` +
		`found|moved|redirect|not implemented|not supported`)
)

// isProxyRefusal reports whether err is a proxy's refusal of a tunnel for req, and one that may pass.
//
// net/http drops the status of that answer, and makes a plain error of its wording. Proxies word
// their faults in many ways and their bans in few, so what does not read as a ban counts as a fault.
func isProxyRefusal(base http.RoundTripper, req *http.Request, err error) bool {
	direct, ok := base.(*http.Transport)
	switch {
	case !ok, direct.Proxy == nil, req.URL.Scheme != "https",
		direct.OnProxyConnectResponse != nil, direct.GetProxyConnectHeader != nil, // err may be theirs
		reflect.TypeOf(err) != plainErrorType, netHTTPText.MatchString(err.Error()), finalWording.MatchString(err.Error()):
		return false
	}
	proxy, err := direct.Proxy(req)
	return err == nil && proxy != nil
}

// A proxyError is a proxy's refusal of a tunnel that may pass. It is not marked, so that the
// user's Classify has a say.
type proxyError struct{ *transportError }

func (proxyError) ConnectionError() bool { return true }
