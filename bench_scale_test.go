package retryquota_test

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/retryquota/retryquota/internal/testheap"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/window"
)

// BenchmarkWaiters reports the time for each waiter, which must not grow with their number.
func BenchmarkWaiters(b *testing.B) {
	for _, n := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			for b.Loop() {
				quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Trickle, o.MaxWait = 0, time.Hour })
				_, _ = quota.GetToken(b.Context(), 500)
				var started, served sync.WaitGroup
				started.Add(n)
				for range n {
					served.Go(func() {
						started.Done()
						_, _ = quota.GetToken(b.Context(), 5)
					})
				}
				started.Wait()
				for range n {
					_ = quota.AddTokens(5)
				}
				served.Wait()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/waiter")
		})
	}
}

// BenchmarkHeld reports the time and memory for each held call, which must not grow with their number.
func BenchmarkHeld(b *testing.B) {
	for _, n := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint("n=", n), func(b *testing.B) {
			var heap int64
			for b.Loop() {
				r := retry.NewStandard(func(o *retry.StandardOptions) {
					o.RateLimiter, o.Backoff, o.MaxHold = ratelimit.None, noticeableBackoff{}, time.Hour
				})
				b.StopTimer()
				for range 20 {
					call := r.Begin(b.Context())
					_ = call.Final(status(503))
				}
				before := testheap.Live()
				b.StartTimer()

				var decided, done sync.WaitGroup
				decided.Add(n)
				for range n {
					done.Go(func() {
						call := r.Begin(b.Context())
						_, _ = call.Decide(status(503), retry.ReplaySafe)
						decided.Done()
						_ = call.Wait()
					})
				}
				decided.Wait()
				b.StopTimer()
				time.Sleep(50 * time.Millisecond)
				heap = testheap.Live() - before
				b.StartTimer()
				for range n {
					_, _ = retry.Do(b.Context(), r, func(context.Context) (int, error) { return 1, nil })
				}
				done.Wait()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/call")
			b.ReportMetric(float64(heap)/float64(n), "heap-B/call")
		})
	}
}

// noticeableBackoff is the shortest backoff after which a retry can be held.
type noticeableBackoff struct{}

func (noticeableBackoff) BackoffDelay(int, error) (time.Duration, error) { return 1, nil }

// BenchmarkKeyMemory reports the heap that a live key of a MemoryStore takes, when it has
// been used in one bucket and in several.
func BenchmarkKeyMemory(b *testing.B) {
	const per = 20 * time.Second
	for _, n := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint("keys=", n), func(b *testing.B) {
			for b.Loop() {
				before := testheap.Live()
				limiter, _ := window.New(window.NewMemoryStore(), 100, per)
				for _, unit := range []string{"B/new-key", "B/busy-key"} {
					for i := range n {
						_, _ = limiter.Allow(b.Context(), "user-"+strconv.Itoa(i), 1)
					}
					b.ReportMetric(float64(testheap.Live()-before)/float64(n), unit)
					time.Sleep(per / 20) // into the next bucket
				}
				runtime.KeepAlive(limiter)
			}
		})
	}
}
