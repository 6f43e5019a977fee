package retryhttp_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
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
		"StreamContext": func(ctx context.Context, r *retry.Standard, op operation) error {
			call := r.Begin(ctx)
			defer call.Abandon()
			for {
				ctx, cancel := call.StreamContext()
				again, err := call.Next(op(ctx))
				cancel()
				if !again {
					return err
				}
			}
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
			s := unavailableSite(t)
			err := loop(t.Context(), retry.NewStandard(noBackoff), func(ctx context.Context) error { return s.callBare(ctx, method) })
			_, unchanged := err.(*bareError) //nolint:errorlint // it must not be wrapped
			if n := s.requests.Load(); n != want || !unchanged {
				t.Errorf("%s, %s: %v after %d requests, want the client's error after %d", name, method, err, n, want)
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

// A declaredError has its status in a method, and no headers either.
type declaredError int

func (e declaredError) Error() string       { return http.StatusText(int(e)) }
func (e declaredError) HTTPStatusCode() int { return int(e) }

// A headerError keeps the response's headers, as Google's errors do.
type headerError struct {
	Code   int
	Header http.Header
}

func (e *headerError) Error() string { return http.StatusText(e.Code) }

func TestOnlyTheErrorOfAStopIsFinal(t *testing.T) {
	s := unavailableSite(t)
	stopAt503 := func(ctx context.Context) { _ = s.callBare(ctx, http.MethodPost) }
	for _, row := range []struct {
		reason   string
		before   func(opCtx context.Context)
		err      error
		attempts int
	}{
		{"the status of the stop", stopAt503, &bareError{503}, 1},
		{"the same in a method", stopAt503, declaredError(503), 1},
		{"another host's 429, after a 503 that the op tolerates", stopAt503, &bareError{429}, 3},
		{"a 503 whose headers show no stop", stopAt503, &headerError{503, http.Header{"Server": {"other"}}}, 3},
		{"a connection that broke", stopAt503, io.ErrUnexpectedEOF, 3},
		{"an unrelated call has stopped", func(context.Context) { stopAt503(t.Context()) }, &bareError{503}, 3},
		{"an earlier attempt's stop", func(ctx context.Context) {
			if retry.Attempt(ctx) == 1 {
				stopAt503(ctx)
			}
		}, nil, 3},
	} {
		attempts := 0
		_ = retry.Run(t.Context(), retry.NewStandard(noBackoff), func(ctx context.Context) error {
			attempts++
			row.before(ctx)
			switch {
			case row.err != nil:
				return row.err
			case attempts == 1:
				return io.ErrUnexpectedEOF
			}
			return &bareError{503}
		})
		if attempts != row.attempts {
			t.Errorf("%s: %d attempts, want %d", row.reason, attempts, row.attempts)
		}
	}
}

func TestEveryStopOfAnAttemptIsRecorded(t *testing.T) {
	statuses := []int{500, 502, 503, 504}
	s := newSite(t, false, func(n int, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(statuses[n%len(statuses)]) })
	for _, status := range statuses {
		attempts := 0
		_ = retry.Run(t.Context(), retry.NewStandard(noBackoff), func(ctx context.Context) error {
			attempts++
			var requests sync.WaitGroup
			for range statuses {
				requests.Go(func() { _ = s.callBare(ctx, http.MethodPost) })
			}
			requests.Wait()
			return &bareError{status}
		})
		if attempts != 1 {
			t.Errorf("%d: %d attempts, want 1", status, attempts)
		}
	}
}

func TestHeadersOfAStoppedResponseCanBeForwarded(t *testing.T) {
	for _, http2 := range []bool{false, true} {
		s := newSite(t, http2, func(_ int, w http.ResponseWriter, req *http.Request) {
			if names := fmt.Sprint(req.Header); strings.Contains(names, "Retryquota") {
				t.Errorf("the server got %s", names)
			}
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		header := http.Header{}
		for range 2 {
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, s.URL, nil)
			req.Header = header
			resp, err := s.client.Do(req)
			if err != nil {
				t.Fatal(err)
			}
			_ = resp.Body.Close()
			header = resp.Header.Clone()
		}
		if class := retry.Classify(&headerError{503, header}); class != retry.Fatal {
			t.Errorf("a copy of the headers has lost the stop: %v", class)
		}
	}
}

func TestAServerCannotForgeAStop(t *testing.T) {
	if class := retry.Classify(&headerError{503, http.Header{"Retryquota-Stopped": {""}}}); class != retry.Transient {
		t.Errorf("got %v", class)
	}
}
