package budget

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// Costs is a price list for HTTP requests. It is safe for concurrent use.
type Costs struct {
	fallback  uint
	byPattern map[string]uint
	mux       http.ServeMux
}

// NewCosts returns a price list whose keys are http.ServeMux patterns, such as
// "GET /v2/status" or "api.example.com/items/{id}". The most specific pattern wins,
// and a request that matches none costs fallback. A host matches on any port, and in any spelling.
//
// A pattern that is malformed, has a port, or conflicts with another, is an error.
func NewCosts(fallback uint, byPattern map[string]uint) (*Costs, error) {
	c := &Costs{fallback: fallback, byPattern: map[string]uint{}}
	for _, pattern := range slices.Sorted(maps.Keys(byPattern)) {
		if err := c.register(pattern, byPattern[pattern]); err != nil {
			return nil, fmt.Errorf("budget: byPattern has the bad pattern %q: %w", pattern, err)
		}
	}
	return c, nil
}

func (c *Costs) register(pattern string, cost uint) (err error) {
	defer func() {
		if complaint := recover(); complaint != nil { // ServeMux has no other way to refuse
			err = fmt.Errorf("%v", complaint)
		}
	}()
	// ServeMux accepts these spellings, but would never match them.
	if slash := strings.Index(pattern, "/"); slash > 0 {
		start := strings.LastIndexAny(pattern[:slash], " \t") + 1
		host := pattern[start:slash]
		if _, _, err := net.SplitHostPort(host); err == nil {
			return errors.New("hosts match on any port, so write it without a port or a scheme")
		}
		pattern = strings.ToUpper(pattern[:start]) + canonicalHost(host) + pattern[slash:]
	}
	if known, ok := c.byPattern[pattern]; ok && known == cost { // another spelling of one pattern
		return nil
	}
	c.mux.Handle(pattern, http.NotFoundHandler())
	c.byPattern[pattern] = cost
	return nil
}

// Of returns the cost of req, which may be a client's request or a server's.
func (c *Costs) Of(req *http.Request) uint {
	if req.URL == nil {
		return c.fallback
	}
	// A client may leave out what ServeMux expects a server to have filled in.
	method, host := cmp.Or(req.Method, http.MethodGet), canonicalHost(cmp.Or(req.Host, req.URL.Host))
	if method != req.Method || host != req.Host {
		req = &http.Request{Method: method, Host: host, URL: req.URL}
	}
	_, pattern := c.mux.Handler(req)
	if cost, ok := c.byPattern[pattern]; ok {
		return cost
	}
	return c.fallback
}

// canonicalHost returns the one spelling of host that patterns and requests are compared
// in: lower case, without a port or a final dot, and an IPv6 address short and in brackets.
func canonicalHost(host string) string {
	if !strings.Contains(host, ":") {
		return strings.ToLower(strings.TrimSuffix(host, "."))
	}
	if name, _, err := net.SplitHostPort(host); err == nil {
		return canonicalHost(name)
	}
	address := strings.Replace(strings.Trim(host, "[]"), "%25", "%", 1) // a URL escapes the % of a zone
	if ip, err := netip.ParseAddr(address); err == nil {
		return "[" + ip.String() + "]"
	}
	return strings.ToLower(host)
}
