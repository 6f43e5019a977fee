package clients

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// The recipe for a new token after a 401 is all that stands above the tests.

// A tokenTransport authorizes requests. After a 401 it gets a new token, and sends the request once more.
type tokenTransport struct {
	retrying http.RoundTripper
	fetch    func() (*oauth2.Token, error) // it must not cache, as oauth2's own TokenSources do

	mu    sync.Mutex // held during a fetch, so that callers share it
	token *oauth2.Token
}

func newTokenTransport(base http.RoundTripper, fetch func() (*oauth2.Token, error)) *tokenTransport {
	tokens := &tokenTransport{fetch: fetch}
	// retryhttp goes above oauth2's transport, so that each attempt gets the current token.
	tokens.retrying = retryhttp.NewTransport(&oauth2.Transport{Source: tokens, Base: base}, func(o *retryhttp.Options) {
		o.Check = func(resp *http.Response) error {
			if resp.StatusCode == 401 && tokens.dropOnce(resp.Request) {
				return retry.Mark(errors.New("the token was refused"), retry.Conflict)
			}
			return retryhttp.Check(resp)
		}
	})
	return tokens
}

// refusedKey is the context key of a *bool that says whether a call has had a 401. The number of
// the attempt would not do, since the first 401 may follow a 503.
type refusedKey struct{}

func (t *tokenTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	return t.retrying.RoundTrip(req.WithContext(context.WithValue(req.Context(), refusedKey{}, new(bool))))
}

// Token implements oauth2.TokenSource.
func (t *tokenTransport) Token() (*oauth2.Token, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.token.Valid() {
		token, err := t.fetch()
		if err != nil {
			return nil, err
		}
		t.token = token
	}
	return t.token, nil
}

// dropOnce forgets the token that req was refused with, unless another call has replaced it already.
// It returns false if req's call has been refused before.
func (t *tokenTransport) dropOnce(req *http.Request) bool {
	refused := req.Context().Value(refusedKey{}).(*bool)
	if *refused {
		return false
	}
	*refused = true

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.token != nil && req.Header.Get("Authorization") == t.token.Type()+" "+t.token.AccessToken {
		t.token = nil
	}
	return true
}

// An issuer is an API with its token endpoint. Its tokens are the numbers from 1.
type issuer struct {
	issued, requests, applied atomic.Int64
	revokedUpTo               atomic.Int64
	failures                  atomic.Int64 // how many requests are yet to get a 429
}

func (s *issuer) handle(w http.ResponseWriter, req *http.Request) {
	_, _ = io.Copy(io.Discard, req.Body)
	if req.URL.Path == "/token" {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"access_token": "%d", "token_type": "bearer", "expires_in": 3600}`, s.issued.Add(1))
		return
	}
	// Answers take different times, so some 401s come after the token has been replaced.
	time.Sleep(time.Duration(s.requests.Add(1)%50) * time.Millisecond)
	var token int64
	_, _ = fmt.Sscanf(req.Header.Get("Authorization"), "Bearer %d", &token)
	switch {
	case s.failures.Add(-1) >= 0:
		w.WriteHeader(http.StatusTooManyRequests)
	case token <= s.revokedUpTo.Load():
		w.WriteHeader(http.StatusUnauthorized)
	default:
		s.applied.Add(1)
	}
}

func TestTokenRecipe(t *testing.T) {
	type counts struct{ lost, applied, requests, tokens int64 }
	for _, tt := range []struct {
		reason                       string
		calls, revokedUpTo, failures int64
		want                         counts
	}{
		{"many callers share one new token", 500, 1, 0, counts{applied: 500, tokens: 2}},
		{"the 401 follows another failure", 1, 1, 1, counts{applied: 1, requests: 3, tokens: 2}},
		{"no token helps", 1, 1000, 0, counts{lost: 1, requests: 2, tokens: 2}},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := &issuer{}
			s.revokedUpTo.Store(tt.revokedUpTo)
			s.failures.Store(tt.failures)
			plain := inMemory(t, s.handle)
			config := clientcredentials.Config{ClientID: "test", ClientSecret: "test", TokenURL: memoryURL + "/token", AuthStyle: oauth2.AuthStyleInHeader}
			client := &http.Client{Transport: newTokenTransport(plain.Transport, func() (*oauth2.Token, error) {
				return config.Token(context.WithValue(t.Context(), oauth2.HTTPClient, plain))
			})}

			var lost atomic.Int64
			var wg sync.WaitGroup
			for range tt.calls {
				wg.Go(func() {
					resp, err := client.Post(memoryURL+"/orders", "text/plain", strings.NewReader("order"))
					if err != nil {
						t.Error(err)
						return
					}
					defer resp.Body.Close()
					if resp.StatusCode != http.StatusOK {
						lost.Add(1)
					}
				})
			}
			wg.Wait()
			got := counts{lost.Load(), s.applied.Load(), s.requests.Load(), s.issued.Load()}
			if tt.calls > 1 {
				got.requests = 0 // a call that starts late may get the new token at once
			}
			if got != tt.want {
				t.Errorf("%s: got %+v, want %+v", tt.reason, got, tt.want)
			}
		})
	}
}
