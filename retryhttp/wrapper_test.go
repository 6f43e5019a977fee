package retryhttp_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

func TestWrapperSeesTheAttemptsNumber(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		var numbers []int
		s := serve(statuses(503, 503, 200))
		s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
			numbers = append(numbers, retry.Attempt(req.Context()))
			return s.base.RoundTrip(req)
		}))
		s.want(s.get(), 200, 0, 3)
		// Under an outer loop, the number is still the Transport's.
		_ = retry.Run(t.Context(), retry.NewStandard(noBackoff), func(ctx context.Context) error {
			if retry.Attempt(ctx) == 1 {
				return retry.Mark(context.Canceled, retry.Transient)
			}
			return send(s.client, s.request("GET", nil).WithContext(ctx)).err
		})
		if want := []int{1, 2, 3, 1}; !slices.Equal(numbers, want) {
			t.Errorf("got %v, want %v", numbers, want)
		}
	})
}

func TestCheckSeesTheRequestAsItWasSent(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, clones := range []bool{false, true} {
			var seen []string
			s := serve(statuses(503, 200))
			s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
				if clones {
					req = req.Clone(req.Context())
				}
				req.Header.Set("Authorization", fmt.Sprint("token ", retry.Attempt(req.Context())))
				return s.base.RoundTrip(req)
			}), func(o *retryhttp.Options) {
				byDefault := o.Check
				o.Check = func(resp *http.Response) error {
					seen = append(seen, resp.Request.Header.Get("Authorization"))
					return byDefault(resp)
				}
			})
			req := s.request("GET", nil)
			s.want(send(s.client, req), 200, 0, 2)
			if want := []string{"token 1", "token 2"}; !slices.Equal(seen, want) {
				t.Errorf("clones %v: Check saw %q, want %q", clones, seen, want)
			}
			if len(req.Header) > 0 {
				t.Errorf("clones %v: the caller's request has %v", clones, req.Header)
			}
		}
	})
}
