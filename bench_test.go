package retryquota_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/aws/smithy-go/metrics"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/retrysql"
	"github.com/retryquota/retryquota/window"
)

// A workload is one use of the public API. The comparison with other libraries is in
// lab/peers.
type workload struct {
	name   string
	allocs float64 // the most for one op; anyAllocs if that is not promised
	setUp  func() (op func(i int))
}

const anyAllocs = math.MaxInt32

func BenchmarkAPI(b *testing.B) {
	for _, w := range workloads(b.Context()) {
		for _, goroutines := range []int{1, 8, 1000} {
			b.Run(fmt.Sprintf("%s/goroutines=%d", w.name, goroutines), func(b *testing.B) {
				op := w.setUp()
				b.ReportAllocs()
				b.ResetTimer()
				var wg sync.WaitGroup
				for g := range goroutines {
					wg.Go(func() {
						start := rand.IntN(1 << 29)
						for i := range (b.N + g) / goroutines {
							op(start + i)
						}
					})
				}
				wg.Wait()
			})
		}
	}
}

func TestAllocations(t *testing.T) {
	for _, w := range workloads(t.Context()) {
		if w.allocs != anyAllocs {
			op, i := w.setUp(), 0
			if got := testing.AllocsPerRun(1000, func() { op(i); i++ }); got > w.allocs {
				t.Errorf("%s: %v allocations, want at most %v", w.name, got, w.allocs)
			}
		}
	}
}

func workloads(ctx context.Context) (all []workload) {
	add := func(name string, allocs float64, setUp func() func(int)) {
		all = append(all, workload{name, allocs, setUp})
	}
	quotaWorkloads(ctx, add)
	retryWorkloads(ctx, add)
	recoveryWorkloads(ctx, add)
	httpWorkloads(ctx, add)
	limiterWorkloads(ctx, add)
	return all
}

type addFunc = func(name string, allocs float64, setUp func() func(int))

func quotaWorkloads(ctx context.Context, add addFunc) {
	for _, size := range []uint{50_000, math.MaxUint} {
		add(fmt.Sprint("TokenBucket/size=", size), 0, func() func(int) {
			bucket := ratelimit.NewTokenBucket(size)
			return func(int) { bucket.Retrieve(5); bucket.Refund(5) }
		})
	}
	const size = 50_000
	for _, kind := range []struct {
		name string
		new  func() retry.RateLimiter
	}{
		{"TokenRateLimit", func() retry.RateLimiter { return ratelimit.NewTokenRateLimit(size) }},
		{"Elastic", func() retry.RateLimiter {
			return ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Tokens = size })
		}},
	} {
		add(kind.name+"/AddTokens", 0, func() func(int) {
			quota := kind.new()
			return func(int) { _ = quota.AddTokens(1) }
		})
		for _, percent := range []uint{100, 50, 0} {
			add(fmt.Sprintf("%s/GetToken/full=%d", kind.name, percent), 2, func() func(int) {
				quota := kind.new()
				_, _ = quota.GetToken(ctx, size-size*percent/100)
				return func(i int) {
					if release, err := quota.GetToken(ctx, uint(5+9*(i&1))); err == nil {
						_ = release()
					}
				}
			})
		}
	}
}

type status int

func (s status) Error() string       { return strconv.Itoa(int(s)) }
func (s status) HTTPStatusCode() int { return int(s) }

type vendorError struct{ StatusCode int }

func (e *vendorError) Error() string { return strconv.Itoa(e.StatusCode) }

type emptyTx struct{}

func (emptyTx) Commit(context.Context) error   { return nil }
func (emptyTx) Rollback(context.Context) error { return nil }

func wrapped(err error, depth int) error {
	for range depth {
		err = fmt.Errorf("layer: %w", err)
	}
	return err
}

func retryWorkloads(ctx context.Context, add addFunc) {
	for _, depth := range []int{0, 10, 100} {
		for _, cause := range []error{status(503), errors.New("unknown")} {
			add(fmt.Sprintf("Classify/%v/depth=%d", cause, depth), 0, func() func(int) {
				err := wrapped(cause, depth)
				return func(int) { retry.Classify(err) }
			})
		}
	}
	add("SDK/success", 0, func() func(int) {
		r := retry.NewStandard()
		return func(int) { release, _ := r.GetAttemptToken(ctx); _ = release(nil) }
	})
	add("SDK/success/Adaptive", 0, func() func(int) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })
		return func(int) { release, _ := r.GetAttemptToken(ctx); _ = release(nil) }
	})
	add("Do/success/Adaptive", 1, func() func(int) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })
		return func(int) { _, _ = retry.Do(ctx, r, func(context.Context) (int, error) { return 0, nil }) }
	})
	add("Call/success/Adaptive", 0, func() func(int) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })
		return func(int) { call := r.Begin(ctx); _, _ = call.Next(call.Wait()) }
	})
	add("Do/success/MaxInFlight", 1, func() func(int) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxInFlight = 100 })
		return func(int) { _, _ = retry.Do(ctx, r, func(context.Context) (int, error) { return 0, nil }) }
	})
	add("SDK/retry", 4, func() func(int) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.RetryCost = 0 })
		return func(int) {
			release, _ := r.GetRetryToken(ctx, status(503))
			_, _ = r.RetryDelay(1, status(503))
			_ = release(nil)
		}
	})

	deadline, cancel := context.WithTimeout(ctx, time.Hour)
	context.AfterFunc(ctx, cancel)
	meter, _ := retry.MeterObserver(metrics.NopMeterProvider{})
	for _, v := range []struct {
		name   string
		ctx    context.Context
		allocs float64
		option func(*retry.StandardOptions)
	}{
		{"plain", ctx, 1, func(*retry.StandardOptions) {}},
		{"deadline", deadline, 1, func(*retry.StandardOptions) {}},
		{"timeout", ctx, anyAllocs, func(o *retry.StandardOptions) { o.AttemptTimeout = time.Hour }},
		{"log", ctx, 1, func(o *retry.StandardOptions) { o.Observe = retry.LogObserver(slog.New(slog.DiscardHandler)) }},
		{"meter", ctx, anyAllocs, func(o *retry.StandardOptions) { o.Observe = meter }},
	} {
		add("Do/success/"+v.name, v.allocs, func() func(int) {
			r := retry.NewStandard(v.option)
			return func(int) { _, _ = retry.Do(v.ctx, r, func(context.Context) (int, error) { return 1, nil }) }
		})
		add("Do/outage/"+v.name, anyAllocs, func() func(int) {
			r := retry.NewStandard(v.option, func(o *retry.StandardOptions) { o.BaseDelay = 0 })
			return func(int) { _, _ = retry.Do(v.ctx, r, func(context.Context) (int, error) { return 0, status(503) }) }
		})
	}
	add("Run/success", 1, func() func(int) {
		r := retry.NewStandard()
		return func(int) { _ = retry.Run(ctx, r, func(context.Context) error { return nil }) }
	})
	add("Status", 0, func() func(int) {
		r := retry.NewStandard()
		return func(int) { r.Status() }
	})
	add("Do/success/MaxInFlight/Adaptive", anyAllocs, func() func(int) {
		r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxInFlight, o.Adaptive = 4, true })
		return func(int) { _, _ = retry.Do(ctx, r, func(context.Context) (int, error) { return 0, nil }) }
	})
	add("Classify/field", 0, func() func(int) {
		var err error = &vendorError{StatusCode: http.StatusServiceUnavailable}
		return func(int) { retry.Classify(err) }
	})
	add("TransactWith/success", 1, func() func(int) {
		r, begin := retry.NewStandard(), func(context.Context) (emptyTx, error) { return emptyTx{}, nil }
		return func(int) {
			_ = retrysql.TransactWith(ctx, r, begin, func(context.Context, emptyTx) error { return nil })
		}
	})
	add("Call/success", 0, func() func(int) {
		r := retry.NewStandard()
		return func(int) { call := r.Begin(ctx); _, _ = call.Next(nil) }
	})
	add("Attach/success", anyAllocs, func() func(int) {
		r := retry.NewStandard()
		send := middleware.HandlerFunc(func(context.Context, any) (any, middleware.Metadata, error) { return nil, middleware.Metadata{}, nil })
		return func(int) {
			stack := middleware.NewStack("Get", smithyhttp.NewStackRequest)
			_ = r.Attach(stack)
			_, _, _ = stack.HandleMiddleware(ctx, nil, send)
		}
	})
}

// recoveryWorkloads are calls with options of their own, and calls whose first attempts fail.
func recoveryWorkloads(ctx context.Context, add addFunc) {
	succeed := func(context.Context) (int, error) { return 1, nil }
	add("With", anyAllocs, func() func(int) {
		r := retry.NewStandard()
		return func(int) { _, _ = retry.Do(ctx, r.With(func(o *retry.StandardOptions) { o.MaxAttempts = 5 }), succeed) }
	})
	for _, depth := range []int{1, 10} {
		add(fmt.Sprint("Watch/depth=", depth), anyAllocs, func() func(int) {
			r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts, o.BaseDelay, o.RetryCost = 2, 0, 0 })
			return func(int) {
				watched := ctx
				for range depth {
					watched, _ = retry.Watch(watched)
				}
				_, _ = retry.Do(watched, r, func(context.Context) (int, error) { return 0, status(503) })
			}
		})
	}
	for _, v := range []struct {
		name     string
		err      error
		failures int
	}{
		{"Transient", status(503), 1},
		{"Conflict", retry.Mark(status(409), retry.Conflict), 1},
		{"Progress/steps=10", retry.Progress(io.ErrUnexpectedEOF), 10},
		{"Progress/steps=100", retry.Progress(io.ErrUnexpectedEOF), 100},
	} {
		add("Do/recover/"+v.name, anyAllocs, func() func(int) {
			r := retry.NewStandard(func(o *retry.StandardOptions) { o.BaseDelay, o.RetryCost = 0, 0 })
			return func(int) {
				left := v.failures
				_, _ = retry.Do(ctx, r, func(context.Context) (int, error) {
					if left == 0 {
						return 1, nil
					}
					left--
					return 0, v.err
				})
			}
		})
	}
	add("Do/answer/404", anyAllocs, func() func(int) {
		r := retry.NewStandard()
		return func(int) { _, _ = retry.Do(ctx, r, func(context.Context) (int, error) { return 0, status(404) }) }
	})
}

// stub answers with one status, and allocates only for an error's body.
type stub int

var okResponse = &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: new(http.Request)}

func (s stub) RoundTrip(*http.Request) (*http.Response, error) {
	if s == http.StatusOK {
		return okResponse, nil
	}
	return &http.Response{StatusCode: int(s), Body: io.NopCloser(bytes.NewReader([]byte("busy")))}, nil
}

func httpWorkloads(ctx context.Context, add addFunc) {
	over := func(base stub, method string, body []byte, hosts int) func() func(int) {
		return func() func(int) {
			transport := retryhttp.NewTransport(base, func(o *retryhttp.Options) {
				o.Retryer = func(string) *retry.Standard {
					return retry.NewStandard(func(o *retry.StandardOptions) { o.BaseDelay = 0 })
				}
			})
			reqs := make([]*http.Request, hosts)
			for i := range reqs {
				reqs[i], _ = http.NewRequestWithContext(ctx, method, fmt.Sprintf("https://h%d.example.com/", i), bytes.NewReader(body))
			}
			return func(i int) { _, _ = transport.RoundTrip(reqs[i%hosts]) }
		}
	}
	add("HTTP/get/hosts=1", 8, over(200, http.MethodGet, nil, 1))
	for _, hosts := range []int{1000, 10_000, 100_000} {
		add(fmt.Sprint("HTTP/get/hosts=", hosts), anyAllocs, over(200, http.MethodGet, nil, hosts))
	}
	add("HTTP/post", 23, over(200, http.MethodPost, make([]byte, 1<<20), 1))
	add("HTTP/outage", anyAllocs, over(503, http.MethodGet, nil, 1))
	add("HTTP/WithOptions", anyAllocs, func() func(int) {
		transport := retryhttp.NewTransport(stub(200))
		own := retryhttp.WithOptions(ctx, func(o *retry.StandardOptions) { o.MaxAttempts = 5 })
		req := httptest.NewRequestWithContext(own, http.MethodGet, "https://example.com/", nil)
		return func(int) { _, _ = transport.RoundTrip(req) }
	})
	for _, hosts := range []int{10, 4000} {
		add(fmt.Sprint("HTTP/Retryers/hosts=", hosts), anyAllocs, func() func(int) {
			transport := retryhttp.NewTransport(stub(200))
			for i := range hosts {
				_, _ = transport.RoundTrip(httptest.NewRequest(http.MethodGet, fmt.Sprintf("https://h%d.example.com/", i), nil))
			}
			return func(int) {
				for _, r := range transport.Retryers() {
					r.Status()
				}
			}
		})
	}
	add("HTTP/Check", anyAllocs, func() func(int) {
		resp := &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"X-Ratelimit-Remaining": {"0"}, "X-Ratelimit-Reset": {"30"}}}
		return func(int) { _ = retryhttp.Check(resp) }
	})
	add("HTTP/Handler", anyAllocs, func() func(int) {
		handler := retryhttp.Handler(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		return func(int) { handler.ServeHTTP(new(httptest.ResponseRecorder), new(http.Request)) }
	})
	add("HTTP/RetryAfter", 1, func() func(int) {
		header := http.Header{"Retry-After": {"120"}}
		return func(int) { retryhttp.RetryAfter(header) }
	})
}

func limiterWorkloads(ctx context.Context, add addFunc) {
	newBudget := func(perSecond float64) *budget.Budget {
		b, _ := budget.New(func(o *budget.Options) { o.Capacity, o.PerSecond = 10_000, perSecond })
		return b
	}
	add("Bucket", 0, func() func(int) {
		full := budget.NewBucket(5, 1, 200)
		return func(i int) { b := full; b.TryAcquireOne(uint64(i)) }
	})
	add("Budget/allowed", 0, func() func(int) { b := newBudget(1e9); return func(int) { _ = b.TryConsume(1) } })
	add("Budget/refused", 1, func() func(int) { b := newBudget(1); return func(int) { _ = b.TryConsume(10_000) } })
	add("Budget/Wait", 0, func() func(int) { b := newBudget(1e9); return func(int) { _ = b.Wait(ctx, 1) } })
	for _, routes := range []int{10, 100, 1000} {
		add(fmt.Sprint("Costs/routes=", routes), anyAllocs, func() func(int) {
			byPattern := map[string]uint{}
			for i := range routes {
				byPattern[fmt.Sprintf("GET /v2/kind%d/{id}", i)] = 2
			}
			costs, _ := budget.NewCosts(1, byPattern)
			req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "https://example.com/v2/kind7/12", nil)
			return func(int) { costs.Of(req) }
		})
	}
	for _, v := range []struct {
		name     string
		keys     int
		limit    uint
		weighted bool
	}{
		{"allowed", 1, math.MaxUint, false}, {"weighted", 1, math.MaxUint, true}, {"refused", 1, 1, false},
		{"allowed", 10_000, math.MaxUint, false}, {"allowed", 100_000, math.MaxUint, false},
	} {
		add(fmt.Sprintf("Window/%s/keys=%d", v.name, v.keys), 0, func() func(int) {
			limiter, _ := window.New(window.NewMemoryStore(), v.limit, time.Hour, func(o *window.Options) { o.Weighted = v.weighted })
			keys := make([]string, v.keys)
			for i := range keys {
				keys[i] = "user-" + strconv.Itoa(i)
				_, _ = limiter.Allow(ctx, keys[i], 1)
			}
			return func(i int) { _, _ = limiter.Allow(ctx, keys[i%len(keys)], 1) }
		})
	}
}
