package retryhttp_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// answering gives each request the same response.
func answering(status int, header http.Header, body string) handler {
	return func(_ int, w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Date", date)
		maps.Copy(w.Header(), header)
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func TestDefaultCheck(t *testing.T) {
	t.Parallel()
	const spent, unsafe, refused = retry.AttemptsSpent, retry.NotReplayable, retry.ServerRefused
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			statuses  []int
			header    http.Header
			class     retry.Class
			get, post retry.Reason
		}{
			{[]int{408, 503, 520, 521, 522, 523, 524, 529}, nil, retry.Transient, spent, unsafe},
			{[]int{400, 403, 409, 501, 525}, nil, retry.Fatal, 0, 0},
			{[]int{403, 429}, headers("Retry-After", "0"), retry.Throttle, spent, spent},
			{[]int{403}, headers("X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint(unixDate)), retry.Throttle, spent, spent},
			{[]int{403}, headers("X-RateLimit-Remaining", "9", "X-RateLimit-Reset", fmt.Sprint(unixDate)), retry.Fatal, 0, 0},
			{[]int{403}, headers("X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint(unixDate-1)), retry.Throttle, spent, spent},
			{[]int{403}, headers("Retry-After", "Fri, 15 Jan 2027 07:59:59 GMT"), retry.Throttle, spent, spent},
			{[]int{403}, headers("Retry-After", "never"), retry.Fatal, 0, 0},
			{[]int{200, 404}, headers("Retry-After", "0"), retry.Fatal, 0, 0},
			{[]int{409, 501}, headers("X-Should-Retry", "true"), retry.Transient, spent, unsafe},
			{[]int{400}, headers("Stripe-Should-Retry", "True"), retry.Transient, spent, unsafe},
			{[]int{429}, headers("X-Should-Retry", "true"), retry.Throttle, spent, spent},
			{[]int{200}, headers("X-Should-Retry", "true"), retry.Fatal, 0, 0},
			{[]int{503}, headers("X-Should-Retry", "false"), retry.Transient, refused, unsafe},
			{[]int{429}, headers("Stripe-Should-Retry", "false"), retry.Throttle, refused, refused},
			{[]int{200, 400, 501}, headers("X-Should-Retry", "false"), retry.Fatal, 0, 0},
			{[]int{503}, headers("X-Should-Retry", "never"), retry.Transient, spent, unsafe},
		} {
			for _, status := range tt.statuses {
				s := serve(answering(status, tt.header, "text"))
				for method, reason := range map[string]retry.Reason{"GET": tt.get, "POST": tt.post} {
					s.requests.Store(0)
					got := send(s.client, s.request(method, nil))
					s.want(got, status, reason, map[bool]int64{false: 1, true: 3}[reason == spent])
					if got.body != "text" || s.events[0].Class != tt.class {
						t.Errorf("%s, %d %v: %q, and %v", method, status, tt.header, got.body, s.events[0].Class)
					}
				}
			}
		}
	})
}

// firstDelay returns the wait before the first retry of a GET, without sitting it out.
func (s *site) firstDelay() time.Duration {
	ctx, cancel := context.WithCancel(s.t.Context())
	defer cancel()
	s.onEvent = func(retry.Event) { cancel() }
	s.want(send(s.client, s.request("GET", nil).WithContext(ctx)), 0, retry.Canceled, 1)
	return s.events[0].Delay
}

func TestWaitHeadersOnTheWire(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range waitHeaders {
			if got := serve(answering(503, tt.header, "")).firstDelay(); got < tt.want || got > tt.want*6/5 {
				t.Errorf("%s: a wait of %v, want %v", tt.reason, got, tt.want)
			}
		}
	})
}

func FuzzHostileHeaders(f *testing.F) {
	addHostileValues(f)
	f.Fuzz(func(t *testing.T, which uint8, value, other string) {
		synctest.Test(t, func(t *testing.T) {
			h := headers(waitNames[int(which)%len(waitNames)], value, "Date", other, "X-Should-Retry", other,
				"RateLimit-Remaining", other, "X-RateLimit-Remaining", "0")
			var times []time.Time
			visit(t, retryhttp.NewTransport(roundTripFunc(func(*http.Request) (*http.Response, error) {
				times = append(times, time.Now())
				return &http.Response{StatusCode: []int{403, 429, 503}[which%3], Header: h}, nil
			})), "http://a.test")
			for i, at := range append(times[1:], time.Now()) {
				if waited := at.Sub(times[i]); waited > time.Minute {
					t.Errorf("%q: waited %v", h, waited)
				}
			}
		})
	})
}

func TestCheckReadsTheBody(t *testing.T) {
	t.Parallel()
	byCode := func(resp *http.Response) error {
		defer resp.Body.Close()
		var body struct{ Code string }
		_ = json.NewDecoder(resp.Body).Decode(&body)
		switch err := errors.New(body.Code); body.Code {
		case "insufficient_quota":
			return retry.Mark(err, retry.Fatal)
		case "rate limited":
			return retry.Mark(err, retry.Throttle)
		case "conflict":
			return retry.Mark(err, retry.Conflict)
		case "busy":
			return retry.Mark(err, retry.Transient)
		case "later":
			return retry.After(err, 0)
		case "wrapped":
			return fmt.Errorf("%w: %w", err, retryhttp.Check(resp))
		case "unknown", "connection reset":
			return err
		}
		return retryhttp.Check(resp)
	}
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			method   string
			status   int
			code     string
			header   http.Header
			reason   retry.Reason
			requests int64
		}{
			{"GET", 429, "insufficient_quota", nil, 0, 1},
			{"POST", 200, "rate limited", nil, retry.AttemptsSpent, 3},
			{"POST", 409, "conflict", nil, retry.AttemptsSpent, 3},
			{"POST", 200, "busy", nil, retry.NotReplayable, 1},
			{"POST", 502, "later", nil, retry.NotReplayable, 1},
			{"POST", 429, "later", nil, retry.AttemptsSpent, 3},
			{"GET", 502, "later", headers("Retry-After", "3600"), retry.AttemptsSpent, 3},
			{"GET", 200, "busy", headers("Retry-After", "3600"), retry.HintTooLong, 1},
			{"GET", 200, "busy", headers("X-Should-Retry", "false"), retry.ServerRefused, 1},
			{"GET", 503, "unknown", nil, 0, 1},
			{"GET", 429, "unknown", nil, 0, 1},
			{"POST", 429, "wrapped", nil, retry.AttemptsSpent, 3},
			{"GET", 400, "connection reset", nil, 0, 1},
			{"GET", 200, "connection reset", nil, retry.AttemptsSpent, 3},
			{"GET", 503, "", nil, retry.AttemptsSpent, 3},
			{"GET", 200, "", nil, 0, 1},
		} {
			body := fmt.Sprintf(`{"code": %q}`, tt.code) + strings.Repeat(" ", 100_000)
			s := serve(answering(tt.status, tt.header, body)).checking(byCode)
			got := send(s.client, s.request(tt.method, strings.NewReader("query")))
			s.want(got, tt.status, tt.reason, tt.requests)
			if got.body != body {
				t.Errorf("%+v: the caller got %d bytes", tt, len(got.body))
			}
		}
	})
}

func endless(w http.ResponseWriter) {
	for err := error(nil); err == nil; {
		_, err = w.Write(make([]byte, 4096))
	}
}

func TestCheckThatMisbehaves(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		closed := make(chan struct{}, 4)
		s := serve(func(_ int, w http.ResponseWriter, _ *http.Request) {
			endless(w)
			closed <- struct{}{}
		}, func(o *retry.StandardOptions) { o.MaxAttempts = 2 })
		s.checking(func(resp *http.Response) error {
			read, err := io.ReadAll(resp.Body)
			if len(read) > 65<<10 || !strings.Contains(fmt.Sprint(err), "64 KiB") {
				t.Errorf("Check read %d bytes, and then %v", len(read), err)
			}
			resp.Body = http.NoBody
			return retry.Mark(err, retry.Transient)
		})
		resp, err := s.client.Do(s.request("GET", nil))
		if err != nil {
			t.Fatal(err)
		}
		if _, err := io.CopyN(io.Discard, resp.Body, 1<<20); err != nil || resp.Body.Close() != nil {
			t.Error(err)
		}
		await(t, "the first body to be closed", closed)
		await(t, "the second body to be closed", closed)

		defer func() {
			if got := recover(); got != "boom" {
				t.Errorf("recovered %v", got)
			}
			await(t, "the body to be closed after the panic", closed)
		}()
		s.checking(func(*http.Response) error { panic("boom") }).get()
	})
}

func TestPanicInCheckFreesTheSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSiteInMemory(t, false, statuses(200), func(o *retry.StandardOptions) { o.MaxInFlight = 1 })
		func() {
			defer func() { _ = recover() }()
			s.checking(func(*http.Response) error { panic("boom") }).get()
		}()
		s.want(s.over(s.base).get(), 200, 0, 2)
	})
}

func TestAttemptTimeoutBoundsCheck(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 1 {
				stall(w, r)
			}
		}, func(o *retry.StandardOptions) { o.AttemptTimeout, o.MaxAttempts = 200*time.Millisecond, 10 })
		got := s.checking(func(resp *http.Response) error { _, err := io.ReadAll(resp.Body); return err }).get()
		wantEqual(t, "the status", got.status, 200)
		wantEqual(t, "the error", got.err, nil)
		wantIs(t, s.events[0].Err, context.DeadlineExceeded)
	})
}

func TestResponseOutlivesACheckThatTimesOut(t *testing.T) {
	checks := map[string]func(*http.Response) error{
		"returns the read's error": func(resp *http.Response) error { _, err := io.ReadAll(resp.Body); return err },
		"falls back":               func(resp *http.Response) error { _, _ = io.ReadAll(resp.Body); return retryhttp.Check(resp) },
	}
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for name, check := range checks {
			for status, want := range map[int]int{200: 0, 429: 429, 503: 503} {
				s := serve(func(_ int, w http.ResponseWriter, r *http.Request) {
					w.WriteHeader(status)
					_, _ = io.WriteString(w, "the start")
					stall(w, r)
					panic(http.ErrAbortHandler)
				}, func(o *retry.StandardOptions) { o.MaxAttempts, o.AttemptTimeout = 2, time.Minute })
				got := s.checking(check).get()
				what := fmt.Sprintf("Check %s, for a %d", name, status)
				wantEqual(t, what+": the status", got.status, want)
				wantEqual(t, what+": the reason", reasonOf(got.err), retry.AttemptsSpent)
				if want != 0 {
					wantEqual(t, what+": the body", got.body, "the start")
				}
				if !errors.Is(got.err, context.DeadlineExceeded) || errors.Is(got.err, context.Canceled) {
					t.Errorf("%s: got %v, want only a timeout", what, got.err)
				}
			}
		}
	})
}

func TestTheRetryersClassifyHasASay(t *testing.T) {
	for status, requests := range map[int]int64{501: 3, 500: 1} {
		s := newSite(t, false, statuses(status), func(o *retry.StandardOptions) {
			o.Classify = func(err error) retry.Class {
				var answer interface{ HTTPStatusCode() int }
				if errors.As(err, &answer) && answer.HTTPStatusCode() == 501 {
					return retry.Transient
				}
				return retry.Fatal
			}
		})
		s.get()
		if s.requests.Load() != requests {
			t.Errorf("%d requests for a %d", s.requests.Load(), status)
		}
	}
}
