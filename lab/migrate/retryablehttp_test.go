package migrate

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// newClient is the code that the page shows.
func newClient(base http.RoundTripper) *http.Client {
	client := &http.Client{Transport: retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) {
				o.MaxAttempts, o.BaseDelay, o.MaxHold = 5, time.Second, 15*time.Second
			})
		}
	})}
	return client
}

// A stub is a base that answers without a network.
type stub func(*http.Request) (*http.Response, error)

func (s stub) RoundTrip(req *http.Request) (*http.Response, error) { return s(req) }

func answer(req *http.Request, status int) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{}, Body: http.NoBody, Request: req}
}

// A maker makes one library's client over a base.
type maker func(base http.RoundTripper) *http.Client

func theirs(configure ...func(*retryablehttp.Client)) maker {
	return func(base http.RoundTripper) *http.Client {
		c := retryablehttp.NewClient()
		c.HTTPClient, c.Logger = &http.Client{Transport: base}, nil
		for _, fn := range configure {
			fn(c)
		}
		return c.StandardClient()
	}
}

func ours(optFns ...func(*retryhttp.Options)) maker {
	return func(base http.RoundTripper) *http.Client {
		return &http.Client{Transport: retryhttp.NewTransport(base, optFns...)}
	}
}

func retryer(optFns ...func(*retry.StandardOptions)) func(*retryhttp.Options) {
	return func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard { return retry.NewStandard(optFns...) }
	}
}

// fetch sends one request through base, and reads the body. It returns the status, or 0 with an error.
func (m maker) fetch(ctx context.Context, method string, base stub) (int, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://127.0.0.1/", nil)
	if err != nil {
		return 0, err
	}
	resp, err := m(base).Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		return 0, err
	}
	return resp.StatusCode, nil
}

// loop makes a loop of the client. An attempt's error reaches it as a response with the status.
func (m maker) loop(method string, status int) loop {
	return func(ctx context.Context, attempt func(context.Context) error) error {
		got, err := m.fetch(ctx, method, func(req *http.Request) (*http.Response, error) {
			if attempt(req.Context()) != nil {
				return answer(req, status), nil
			}
			return answer(req, http.StatusOK), nil
		})
		if err == nil && got != http.StatusOK {
			return errors.New(strconv.Itoa(got))
		}
		return err
	}
}

func (m maker) getting503() loop { return m.loop(http.MethodGet, http.StatusServiceUnavailable) }

func TestTheDefaultsRideOutARestart(t *testing.T) {
	for name, m := range map[string]maker{"theirs": theirs(), "ours": newClient} {
		for _, restart := range []time.Duration{time.Second, 5 * time.Second, 10 * time.Second, 14 * time.Second} {
			for range 20 {
				var start time.Time
				h := m.getting503().run(t, func(_ context.Context, attempt int) error {
					if attempt == 1 {
						start = time.Now()
					}
					if time.Since(start) < restart {
						return errKnown
					}
					return nil
				})
				if h.err != nil {
					t.Fatalf("%s lost a call in a restart of %v, after waits of %v", name, restart, h.waits)
				}
			}
		}
	}
}

func TestRetryMax(t *testing.T) {
	want(t, "theirs", theirs(func(c *retryablehttp.Client) { c.RetryMax = 3 }).getting503().run(t, always(errKnown)).attempts, 4)
	want(t, "ours", ours(retryer(attempts(4))).getting503().run(t, always(errKnown)).attempts, 4)
}

func TestRetryWaitMinAndMax(t *testing.T) {
	const first, longest = time.Second, 4 * time.Second
	l := theirs(func(c *retryablehttp.Client) { c.RetryMax, c.RetryWaitMin, c.RetryWaitMax = 6, first, longest }).getting503()
	wantSpread(t, "RetryWaitMin is the least", l, 0, first, first)
	wantSpread(t, "RetryWaitMax", l, 5, longest, longest)

	l = ours(retryer(attempts(8), func(o *retry.StandardOptions) { o.BaseDelay, o.MaxBackoff = first, longest })).getting503()
	wantSpread(t, "BaseDelay is the most", l, 0, 0, first)
	wantSpread(t, "so is MaxBackoff", l, 5, 0, longest)
}

func TestTheirBackoff(t *testing.T) {
	const ms = time.Millisecond
	for name, m := range map[string]maker{
		"theirs": theirs(func(c *retryablehttp.Client) {
			c.Backoff = func(_, _ time.Duration, retries int, _ *http.Response) time.Duration {
				return time.Duration(retries+1) * 100 * ms
			}
		}),
		"ours": ours(retryer(ownSchedule, attempts(5))),
	} {
		want(t, name, m.getting503().run(t, always(errKnown)).waits, []time.Duration{100 * ms, 200 * ms, 300 * ms, 400 * ms})
	}
}

// A lateBody ends after a minute, or with its request.
type lateBody struct{ ctx context.Context }

func (b lateBody) Read([]byte) (int, error) {
	select {
	case <-time.After(time.Minute):
		return 0, io.EOF
	case <-b.ctx.Done():
		return 0, b.ctx.Err()
	}
}

func TestTimeoutsAndTheBody(t *testing.T) {
	const limit = 10 * time.Second
	for name, tt := range map[string]struct {
		maker maker
		want  time.Duration
	}{
		"HTTPClient.Timeout": {theirs(func(c *retryablehttp.Client) { c.HTTPClient.Timeout = limit }), limit},
		"AttemptTimeout":     {ours(retryer(func(o *retry.StandardOptions) { o.AttemptTimeout = limit })), time.Minute},
		"our client's Timeout": {func(base http.RoundTripper) *http.Client {
			return &http.Client{Transport: retryhttp.NewTransport(base), Timeout: limit}
		}, limit},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			_, _ = tt.maker.fetch(t.Context(), http.MethodGet, func(req *http.Request) (*http.Response, error) {
				resp := answer(req, http.StatusOK)
				resp.Body, resp.ContentLength = io.NopCloser(lateBody{req.Context()}), -1
				return resp, nil
			})
			want(t, name, time.Since(start), tt.want)
		})
	}
}

func TestCheckRetry(t *testing.T) {
	for name, m := range map[string]maker{
		"theirs": theirs(func(c *retryablehttp.Client) {
			c.RetryMax = 2
			c.CheckRetry = func(_ context.Context, resp *http.Response, err error) (bool, error) {
				return errors.Is(err, errUnknown) || resp.StatusCode == http.StatusNotFound, nil
			}
		}),
		"ours": ours(func(o *retryhttp.Options) {
			o.Check = func(resp *http.Response) error {
				if resp.StatusCode == http.StatusNotFound {
					return errUnknown
				}
				return nil
			}
		}, retryer(func(o *retry.StandardOptions) {
			o.Classify = func(err error) retry.Class {
				if errors.Is(err, errUnknown) {
					return retry.Transient
				}
				return retry.Fatal
			}
		})),
	} {
		want(t, name+", a response", m.loop(http.MethodGet, http.StatusNotFound).run(t, always(errKnown)).attempts, 3)
		failing := loop(func(ctx context.Context, attempt func(context.Context) error) error {
			_, err := m.fetch(ctx, http.MethodGet, func(req *http.Request) (*http.Response, error) { return nil, attempt(req.Context()) })
			return err
		})
		want(t, name+", an error", failing.run(t, always(errUnknown)).attempts, 3)
	}
}

func TestPOSTs(t *testing.T) {
	vouching := func(o *retryhttp.Options) { o.Idempotent = func(*http.Request) bool { return true } }
	for name, tt := range map[string]struct {
		maker maker
		want  int
	}{"theirs": {theirs(), 5}, "ours": {ours(), 1}, "ours with Idempotent": {ours(vouching, retryer(attempts(5))), 5}} {
		want(t, name, tt.maker.loop(http.MethodPost, http.StatusServiceUnavailable).run(t, always(errKnown)).attempts, tt.want)
	}
}

func TestWhenRetriesStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		down := stub(func(req *http.Request) (*http.Response, error) {
			return answer(req, http.StatusServiceUnavailable), nil
		})
		passing := func(c *retryablehttp.Client) { c.ErrorHandler = retryablehttp.PassthroughErrorHandler }
		for name, tt := range map[string]struct {
			maker  maker
			status int
		}{"theirs": {theirs(), 0}, "theirs with an ErrorHandler": {theirs(passing), 503}, "ours": {ours(), 503}} {
			status, _ := tt.maker.fetch(t.Context(), http.MethodGet, down)
			want(t, name, status, tt.status)
		}

		resp, err := ours()(down).Get("http://127.0.0.1/")
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if stop, ok := errors.AsType[*retry.Error](retryhttp.Stopped(resp)); !ok || stop.Attempts != 3 {
			t.Errorf("Stopped returned %v", retryhttp.Stopped(resp))
		}
	})
}

func TestHooksAndLogs(t *testing.T) {
	var out bytes.Buffer
	log := slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelDebug}))
	for name, m := range map[string]maker{
		"theirs": theirs(func(c *retryablehttp.Client) {
			c.RetryMax, c.Logger = 2, log
			c.PrepareRetry = func(req *http.Request) error {
				req.Header.Set("Retried", "yes")
				return nil
			}
		}),
		"ours": func(base http.RoundTripper) *http.Client {
			return ours(retryer(func(o *retry.StandardOptions) { o.Observe = retry.LogObserver(log) }))(stub(func(req *http.Request) (*http.Response, error) {
				if retry.Attempt(req.Context()) > 1 {
					req.Header.Set("Retried", "yes")
				}
				return base.RoundTrip(req)
			}))
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			out.Reset()
			var headers []string
			_, _ = m.fetch(t.Context(), http.MethodGet, func(req *http.Request) (*http.Response, error) {
				headers = append(headers, req.Header.Get("Retried"))
				return answer(req, http.StatusServiceUnavailable), nil
			})
			want(t, name+", the headers", headers, []string{"", "yes", "yes"})
			want(t, name+", the retries in the log", strings.Count(out.String(), "retrying"), 2)
		})
	}
}
