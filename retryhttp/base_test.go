package retryhttp_test

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retryhttp"
)

// setDefaultTransport is only for tests that do not run in parallel.
func setDefaultTransport(t *testing.T, transport http.RoundTripper) {
	old := http.DefaultTransport
	http.DefaultTransport = transport
	t.Cleanup(func() { http.DefaultTransport = old })
}

func TestDefaultBaseHasAPoolOfItsOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSiteInMemory(t, false, func(int, http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
		shared := new(http.Transport)
		setDefaultTransport(t, shared)
		s.over(nil)
		shared.DialContext = s.base.DialContext // as main may do, after a package has made its client
		for range 3 {
			var calls sync.WaitGroup
			for range 100 {
				calls.Go(func() { s.get() })
			}
			calls.Wait()
			shared.CloseIdleConnections()
		}
		wantEqual(t, "requests", s.requests.Load(), 300)
		wantEqual(t, "connections", s.conns.Load(), 100)
		wantEqual(t, "the original's MaxIdleConnsPerHost", shared.MaxIdleConnsPerHost, 0)
	})
}

func TestClientForEachRequestSharesItsConnection(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(200))
		setDefaultTransport(t, s.base)
		for n := range int64(20) {
			s.want(s.over(nil).get(), 200, 0, n+1)
		}
		if s.conns.Load() > 2 { // a request may come just before the connection is idle
			t.Errorf("20 requests took %d connections", s.conns.Load())
		}
	})
}

func TestBusyHostsDoNotCrowdEachOtherOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSiteInMemory(t, false, func(int, http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
		shared := http.DefaultTransport.(*http.Transport).Clone()
		shared.Proxy, shared.DialContext = nil, s.base.DialContext
		setDefaultTransport(t, shared)
		for _, s.URL = range []string{"http://a.test", "http://b.test", "http://a.test"} {
			s.over(nil)
			var calls sync.WaitGroup
			for range 100 {
				calls.Go(func() { s.get() })
			}
			calls.Wait()
		}
		if s.requests.Load() != 300 || s.conns.Load() != 200 {
			t.Errorf("%d requests took %d connections", s.requests.Load(), s.conns.Load())
		}
	})
}

func TestNewClientSeesChangesToDefaultTransport(t *testing.T) {
	shared := &http.Transport{DisableKeepAlives: true}
	setDefaultTransport(t, shared)
	for _, status := range []int{200, 201} {
		s := newSite(t, false, statuses(status))
		shared.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, s.Listener.Addr().String())
		}
		s.URL = "https://example.com" // the name in the server's certificate
		if status == 200 {
			shared.TLSClientConfig = new(tls.Config)
			s.want(s.over(nil).get(), 0, 0, 0)
			shared.TLSClientConfig.RootCAs = s.base.TLSClientConfig.RootCAs
		}
		s.want(s.over(nil).get(), status, 0, 1)
	}
}

func TestProtocolRegisteredOnDefaultTransport(t *testing.T) {
	shared := new(http.Transport)
	shared.RegisterProtocol("file", &stubTransport{statuses: []int{418}})
	setDefaultTransport(t, shared)
	req := stubRequest(t.Context())
	req.URL.Scheme = "file"
	if got := send(&http.Client{Transport: retryhttp.NewTransport(nil)}, req); got.status != 418 {
		t.Errorf("got %+v", got)
	}
}

func TestDefaultTransportOfAnotherTypeIsUsedAsItIs(t *testing.T) {
	setDefaultTransport(t, &stubTransport{statuses: []int{418}})
	if got := send(&http.Client{Transport: retryhttp.NewTransport(nil)}, stubRequest(t.Context())); got.status != 418 {
		t.Errorf("got %+v", got)
	}
}

func TestSuccessAllocatesNothing(t *testing.T) {
	base, resp := &http.Transport{}, &http.Response{StatusCode: 200, Body: &countedBody{ReadCloser: http.NoBody}}
	base.RegisterProtocol("http", roundTripFunc(func(*http.Request) (*http.Response, error) { return resp, nil }))
	req := stubRequest(t.Context())
	allocations := func(transport http.RoundTripper) float64 {
		return testing.AllocsPerRun(100, func() {
			if got, err := transport.RoundTrip(req); got != resp || got.Body.Close() != nil {
				t.Fatal(err)
			}
		})
	}
	if plain, ours := allocations(base), allocations(retryhttp.NewTransport(base)); ours > plain {
		t.Errorf("%v allocations, where the base alone makes %v", ours, plain)
	}
}

func TestTransportMayBecomeTheDefault(t *testing.T) {
	s := newSite(t, false, statuses(503, 200))
	setDefaultTransport(t, s.base)
	setDefaultTransport(t, retryhttp.NewTransport(nil, quickly))
	s.want(send(new(http.Client), s.request("GET", nil)), 200, 0, 2)
}
