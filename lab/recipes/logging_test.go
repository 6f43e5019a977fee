package recipes

import (
	"bytes"
	"log/slog"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A logged is the recipe: a base that wraps another, and so sees each attempt.
type logged struct {
	base http.RoundTripper
	log  *slog.Logger
}

func (l logged) RoundTrip(req *http.Request) (*http.Response, error) {
	l.log.Info("sending", "method", req.Method, "url", req.URL.Host+req.URL.Path, "attempt", retry.Attempt(req.Context()))
	return l.base.RoundTrip(req)
}

func TestEachAttemptIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		log := slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return a
		}}))
		base := serve(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
		client := &http.Client{Transport: retryhttp.NewTransport(logged{base, log})}
		resp, err := client.Get("http://user:secret@127.0.0.1/orders?key=secret")
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()

		const line = "level=INFO msg=sending method=GET url=127.0.0.1/orders attempt="
		if want := line + "1\n" + line + "2\n" + line + "3\n"; out.String() != want {
			t.Errorf("logged\n%swant\n%s", &out, want)
		}
	})
}
