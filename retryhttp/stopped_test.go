package retryhttp_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A bareError is what many clients make of a response: its status, and nothing else.
type bareError struct{ StatusCode int }

func (e *bareError) Error() string { return http.StatusText(e.StatusCode) }

func unavailableSite(t *testing.T) *site {
	return newSite(t, false, func(_ int, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
}

// callBare makes a request as such a client does, with a timeout of its own.
func (s *site) callBare(ctx context.Context, method string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, s.URL, http.NoBody)
	if err != nil {
		return err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return &bareError{resp.StatusCode}
}

// healthyRetryer returns a retryer that has had a success since retryhttp last stopped.
func healthyRetryer(t *testing.T) *retry.Standard {
	r := retry.NewStandard(noBackoff)
	_ = retry.Run(t.Context(), r, succeed)
	return r
}

func succeed(context.Context) error { return nil }

type operation = func(context.Context) error

func TestOuterLoopsDoNotRetryAnErrorWithoutHeaders(t *testing.T) {
	for name, loop := range map[string]func(context.Context, *retry.Standard, operation) error{
		"Run": retry.Run,
		"AttemptTimeout": func(ctx context.Context, r *retry.Standard, op operation) error {
			return retry.Run(ctx, r.With(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Minute }), op)
		},
		"nested": func(ctx context.Context, r *retry.Standard, op operation) error {
			return retry.Run(ctx, r, func(ctx context.Context) error { return retry.Run(ctx, r, op) })
		},
		"Call": func(ctx context.Context, r *retry.Standard, op operation) error {
			call := r.Begin(ctx)
			for {
				if again, err := call.Next(op(call.Context())); !again {
					return err
				}
			}
		},
	} {
		for method, want := range map[string]int64{http.MethodGet: 3, http.MethodPost: 1} {
			s, r := unavailableSite(t), healthyRetryer(t)
			for call := range 2 { // its first such error is judged in another way than the rest
				err := loop(t.Context(), r, func(ctx context.Context) error { return s.callBare(ctx, method) })
				_, unchanged := err.(*bareError) //nolint:errorlint // it must not be wrapped
				if n := s.requests.Swap(0); n != want || !unchanged {
					t.Errorf("%s, %s, call %d: %v after %d requests, want the client's error after %d", name, method, call, err, n, want)
				}
			}
		}
	}
}

func TestAMarkRetriesAnErrorWithoutHeaders(t *testing.T) {
	s := unavailableSite(t)
	_ = retry.Run(t.Context(), retry.NewStandard(noBackoff), func(ctx context.Context) error {
		return retry.Mark(s.callBare(ctx, http.MethodPost), retry.Transient)
	})
	if n := s.requests.Load(); n != 3 {
		t.Errorf("%d requests, want 3", n)
	}
}

func TestAnotherCallsStopDoesNotEndRetries(t *testing.T) {
	other := unavailableSite(t)
	stop := func() { _ = other.callBare(t.Context(), http.MethodPost) }
	stop()
	for name, prepare := range map[string]func(*retry.Standard){
		"a new retryer": func(*retry.Standard) {},
		"a stop since its last success": func(r *retry.Standard) {
			_ = retry.Run(t.Context(), r, succeed)
			stop()
		},
		"it has met such an error before": func(r *retry.Standard) {
			_ = retry.Run(t.Context(), r, succeed)
			_ = retry.Run(t.Context(), r, func(context.Context) error { return &bareError{http.StatusServiceUnavailable} })
			_ = retry.Run(t.Context(), r, succeed)
		},
	} {
		r, attempts := retry.NewStandard(noBackoff), 0
		prepare(r)
		_ = retry.Run(t.Context(), r, func(context.Context) error {
			attempts++
			stop()
			return &bareError{http.StatusServiceUnavailable}
		})
		if attempts != 3 {
			t.Errorf("%s: %d attempts, want 3", name, attempts)
		}
	}
}

func TestAStopLeavesHealthyCallsFreeOfAllocations(t *testing.T) {
	_ = unavailableSite(t).callBare(t.Context(), http.MethodPost)
	plain, observed := retry.NewStandard(), retry.NewStandard(func(o *retry.StandardOptions) { o.Observe = func(context.Context, retry.Event) {} })
	for _, r := range []*retry.Standard{plain, observed} {
		if n := testing.AllocsPerRun(100, func() { _ = retry.Run(t.Context(), r, succeed) }); n > 0 {
			t.Errorf("%v allocations", n)
		}
	}
}
