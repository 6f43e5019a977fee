package recipes

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// upload is the recipe. newStream makes the body afresh.
func upload(ctx context.Context, r *retry.Standard, client *http.Client, url string, newStream func() io.Reader) error {
	err := retry.Run(ctx, r, func(ctx context.Context) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodPut, url, newStream())
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.Request.Method != req.Method { // net/http follows a 302 with a GET
			return errors.New("the upload was redirected")
		}
		if resp.StatusCode >= 300 { // Check gives nil for a 404
			return cmp.Or(retryhttp.Check(resp), errors.New(resp.Status))
		}
		return nil
	})
	return err
}

var archive = strings.Repeat("0123456789", 10_000)

// newArchive returns a stream that cannot be rewound.
func newArchive() io.Reader {
	r, w := io.Pipe()
	go func() {
		_, err := io.WriteString(w, archive) // it fails once net/http has closed r
		_ = w.CloseWithError(err)
	}()
	return r
}

func TestUpload(t *testing.T) {
	cut := func(_ http.ResponseWriter, req *http.Request) {
		_, _ = io.CopyN(io.Discard, req.Body, 50_000)
		panic(http.ErrAbortHandler)
	}
	answering := func(status int) http.HandlerFunc {
		return func(w http.ResponseWriter, req *http.Request) {
			_, _ = io.Copy(io.Discard, req.Body)
			w.WriteHeader(status)
		}
	}
	plain := func(base http.RoundTripper) http.RoundTripper { return base }
	retrying := func(base http.RoundTripper) http.RoundTripper {
		return retryhttp.NewTransport(base, func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard {
				return retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 1 })
			}
		})
	}
	for _, tt := range []struct {
		reason    string
		first     http.HandlerFunc
		transport func(base http.RoundTripper) http.RoundTripper
		stored    bool
	}{
		{"a cut", cut, plain, true},
		{"a 503", answering(503), plain, true},
		{"a 403", answering(403), plain, false},
		{"a stop of retryhttp is final", cut, retrying, false},
	} {
		t.Run(tt.reason, func(t *testing.T) {
			var requests atomic.Int64
			var stored atomic.Bool
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				if requests.Add(1) == 1 {
					tt.first(w, req)
					return
				}
				body, _ := io.ReadAll(req.Body)
				stored.Store(string(body) == archive)
			}))
			defer server.Close()
			client := &http.Client{Transport: tt.transport(server.Client().Transport)}
			err := upload(t.Context(), retry.NewStandard(), client, server.URL, newArchive)
			if stored.Load() != tt.stored || (err == nil) != tt.stored {
				t.Errorf("stored: %v, with the error %v", stored.Load(), err)
			}
		})
	}
}

func TestARedirectedUploadIsNoSuccess(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodPut {
			_, _ = io.Copy(io.Discard, req.Body)
			http.Redirect(w, req, "/login", http.StatusFound)
		}
	}))
	defer server.Close()
	err := upload(t.Context(), retry.NewStandard(), server.Client(), server.URL, newArchive)
	if err == nil || !strings.Contains(err.Error(), "redirected") {
		t.Errorf("got %v", err)
	}
}
