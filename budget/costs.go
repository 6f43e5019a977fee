package budget

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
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
// and a request that matches none costs fallback. Write hosts in lower case.
//
// A pattern that is malformed, or conflicts with another, is an error.
func NewCosts(fallback uint, byPattern map[string]uint) (*Costs, error) {
	c := &Costs{fallback: fallback, byPattern: maps.Clone(byPattern)}
	for _, pattern := range slices.Sorted(maps.Keys(byPattern)) {
		if err := c.register(pattern); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *Costs) register(pattern string) (err error) {
	defer func() {
		if complaint := recover(); complaint != nil { // ServeMux has no other way to refuse
			err = fmt.Errorf("budget: byPattern has the bad pattern %q: %v", pattern, complaint)
		}
	}()
	c.mux.Handle(pattern, http.NotFoundHandler())
	return nil
}

// Of returns the cost of req, which may be a client's request or a server's.
func (c *Costs) Of(req *http.Request) uint {
	if req.URL == nil {
		return c.fallback
	}
	// A client may leave out what ServeMux expects a server to have filled in.
	method, host := cmp.Or(req.Method, http.MethodGet), strings.ToLower(cmp.Or(req.Host, req.URL.Host))
	if method != req.Method || host != req.Host {
		req = &http.Request{Method: method, Host: host, URL: req.URL}
	}
	_, pattern := c.mux.Handler(req)
	if cost, ok := c.byPattern[pattern]; ok {
		return cost
	}
	return c.fallback
}
