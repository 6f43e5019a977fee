package retryhttp

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"sync"
)

// idlePerHost is the size of the default base's pool. With net/http's own 2, a busy client
// is always dialing, and so keeps going back to a sick replica.
const idlePerHost = 100

// The clients of several busy hosts may share that pool, so idleInAll replaces
// http.DefaultTransport's limit on the total, unless the program has set another.
const stockIdleInAll, idleInAll = 100, 1000

// A base is where a Transport sends its attempts.
type base struct {
	given http.RoundTripper      // the user's, or http.DefaultTransport
	clone func() *http.Transport // of http.DefaultTransport; nil if given serves every request
}

func newBase(given http.RoundTripper) base {
	if given != nil {
		return base{given: given}
	}
	b := base{given: http.DefaultTransport}
	if original, ok := b.given.(*http.Transport); ok {
		// On first use, since main may yet configure the original.
		b.clone = sync.OnceValue(func() *http.Transport { return latestClone.of(original) })
	}
	return b
}

// of returns the transport for req. A clone lacks the original's registered protocols, such as "file".
func (b base) of(req *http.Request) http.RoundTripper {
	isHTTP := req.URL.Scheme == "http" || req.URL.Scheme == "https"
	if b.clone == nil || !isHTTP {
		return b.given
	}
	return b.clone()
}

// pool returns the transport that holds the connections.
func (b base) pool() http.RoundTripper {
	if b.clone == nil {
		return b.given
	}
	return b.clone()
}

// isDirect reports whether rt is net/http's own transport, whose behavior is known. Any
// other base is taken for a wrapper, which may change the request or send it several times.
func isDirect(rt http.RoundTripper) bool {
	_, direct := rt.(*http.Transport)
	return direct
}

// latestClone is the pool that Transports with a nil base share. Without it, a program that makes
// a client for each request would dial for each, and leave all those connections open.
var latestClone cloneCache

// A cloneCache remembers the latest clone of a transport, and reuses it while the settings are the same.
type cloneCache struct {
	mu       sync.Mutex
	clone    *http.Transport
	settings []any // of its original, when it was made
}

// of returns a clone of original as it is set up now.
func (c *cloneCache) of(original *http.Transport) *http.Transport {
	fresh := newPool(original) // first, since Clone may complete the original's settings
	settings := append(settingsOf(original), settingsOf(original.TLSClientConfig)...)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(settings, c.settings) {
		c.clone, c.settings = fresh, settings
	}
	return c.clone
}

// settingsOf returns config and its exported fields, in a form that can be compared. A slice,
// map, func or interface is compared by its identity, so that two closures of one func differ.
func settingsOf[T any](config *T) []any {
	settings := []any{config}
	if config == nil {
		return settings
	}
	v := reflect.ValueOf(config).Elem()
	for i := range v.NumField() {
		switch field := v.Field(i); {
		case !field.CanInterface():
		case field.Kind() == reflect.Slice, field.Kind() == reflect.Map:
			settings = append(settings, field.UnsafePointer(), field.Len())
		case field.Kind() == reflect.Func, field.Kind() == reflect.Interface:
			settings = append(settings, reflect.ValueOf(field.Interface()))
		default:
			settings = append(settings, field.Interface())
		}
	}
	return settings
}

// newPool returns a clone of original, with room for more idle connections.
func newPool(original *http.Transport) *http.Transport {
	pool := original.Clone()
	pool.MaxIdleConnsPerHost = cmp.Or(pool.MaxIdleConnsPerHost, idlePerHost)
	if pool.MaxIdleConns == stockIdleInAll {
		pool.MaxIdleConns = idleInAll
	}
	if pool.OnProxyConnectResponse == nil {
		pool.OnProxyConnectResponse = checkTunnel
	}
	return pool
}

// checkTunnel judges a proxy's answer to CONNECT by its status, which net/http leaves out of its error.
func checkTunnel(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
	if err := Check(resp); err != nil {
		return fmt.Errorf("asking the proxy for a tunnel: %w", err)
	}
	return nil
}
