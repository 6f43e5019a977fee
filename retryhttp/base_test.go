package retryhttp_test

import (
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
		if s.requests.Load() != 300 || s.conns.Load() != 100 || shared.MaxIdleConnsPerHost != 0 {
			t.Errorf("%d requests took %d connections", s.requests.Load(), s.conns.Load())
		}
	})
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
