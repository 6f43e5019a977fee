package recipes

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/retryquota/retryquota/internal/testserver"
)

const url = "http://127.0.0.1/orders"

// serve returns a transport whose every request goes to handler. It uses no socket, so it works
// under testing/synctest.
func serve(t *testing.T, handler http.HandlerFunc) *http.Transport {
	l := testserver.NewPipeListener()
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { _ = server.Close() })
	return &http.Transport{DialContext: l.Dial}
}

// post sends body, with headers given as names and values in turn. It returns the status, or 0 for an error.
func post(t *testing.T, transport http.RoundTripper, body string, header ...string) int {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		t.Error(err)
		return 0
	}
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := (&http.Client{Transport: transport}).Do(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	_, _ = io.Copy(io.Discard, resp.Body)
	return resp.StatusCode
}
