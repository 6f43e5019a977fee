package retryhttp

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"sync"
)

// idlePerHost is the size of the default base's pool. With net/http's own 2, a busy client
// is always dialing, and so keeps going back to a sick replica.
const idlePerHost = 100

// orDefault returns a func that gives base, or if that is nil, a pool of its own that is set up like
// http.DefaultTransport. The clone is made on first use, since main may yet configure the original.
func orDefault(base http.RoundTripper) func() http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
		if shared, ok := base.(*http.Transport); ok {
			return sync.OnceValue(func() http.RoundTripper { return ownPool(shared) })
		}
	}
	return func() http.RoundTripper { return base }
}

func ownPool(shared *http.Transport) *http.Transport {
	own := shared.Clone()
	own.MaxIdleConnsPerHost = cmp.Or(own.MaxIdleConnsPerHost, idlePerHost)
	if own.OnProxyConnectResponse == nil {
		own.OnProxyConnectResponse = checkTunnel
	}
	return own
}

// checkTunnel judges a proxy's answer to CONNECT by its status, which net/http leaves out of its error.
func checkTunnel(_ context.Context, _ *url.URL, _ *http.Request, resp *http.Response) error {
	if err := Check(resp); err != nil {
		return fmt.Errorf("asking the proxy for a tunnel: %w", err)
	}
	return nil
}
