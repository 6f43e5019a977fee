package adapters

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// RoundTrip makes s the base of a Transport.
func (s *server) RoundTrip(req *http.Request) (*http.Response, error) {
	r := s.serve(req.Context())
	if r.err != nil {
		return nil, r.err
	}
	resp := &http.Response{StatusCode: r.status, Header: http.Header{}, Body: http.NoBody}
	if r.hint > 0 {
		resp.Header.Set("Retry-After", fmt.Sprint(r.hint.Seconds()))
	}
	if r.refused {
		resp.Header.Set("X-Should-Retry", "false")
	}
	return resp, nil
}

func TestHTTP(t *testing.T) {
	check(t, "HTTP", func(ctx context.Context, t *testing.T, r *retry.Standard, s *server) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/", nil)
		if err != nil {
			t.Fatal(err)
		}
		resp, err := retryhttp.NewTransport(s, func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard { return r }
		}).RoundTrip(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode == http.StatusOK {
			return nil
		}
		return errors.Join(errors.New(http.StatusText(resp.StatusCode)), retryhttp.Stopped(resp))
	})
}
