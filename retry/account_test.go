package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// lab/adapters runs the accounting table through every adapter.

type sqlState string

func (s sqlState) Error() string    { return "SQLSTATE " + string(s) }
func (s sqlState) SQLState() string { return string(s) }

func TestWhatAnErrorSaysOfTheDependency(t *testing.T) {
	const (
		healthy   = "deposits, and is refunded"
		unknown   = "is refunded"
		unhealthy = "loses its cost"
	)
	for _, tt := range []struct {
		err  error
		want string
	}{
		{status(400), healthy}, {fmt.Errorf("get: %w", status(404)), healthy}, {retry.Mark(status(409), retry.Fatal), healthy},
		{sqlState("23505"), healthy}, {sqlState("40001"), healthy}, {sqlState("40P01"), healthy},
		{retry.Progress(errBusy), healthy}, {retry.Progress(retry.Mark(errFatal, retry.Fatal)), healthy},
		{errFatal, unknown}, {status(501), unknown}, {retry.Mark(errThrottle, retry.Fatal), unknown},
		{sqlState("53100"), unknown}, {sqlState("57014"), unknown}, {sqlState("58030"), unknown}, {sqlState("XX000"), unknown},
		{errBusy, unhealthy}, {status(408), unhealthy}, {errThrottle, unhealthy}, {retry.Mark(status(404), retry.Transient), unhealthy},
		{sqlState("08006"), unhealthy}, {sqlState("53300"), unhealthy}, {sqlState("57P01"), unhealthy},
		{&retry.Error{Last: status(404)}, unhealthy}, {&retry.Error{Last: retry.Progress(errBusy)}, unhealthy},
		{errors.Join(status(400), ratelimit.QuotaExceededError{}), unhealthy},
	} {
		synctest.Test(t, func(t *testing.T) {
			first, second := newRig(), newRig()
			call := first.Begin(t.Context())
			_ = call.Final(tt.err)
			call = second.Begin(t.Context())
			_, _ = call.Next(errBusy)
			_ = call.Final(tt.err)
			got := map[[2]uint]string{{401, 400}: healthy, {400, 400}: unknown, {400, 386}: unhealthy}[[2]uint{first.quota.Remaining(), second.quota.Remaining()}]
			if got != tt.want {
				t.Errorf("%#v: %q, want %q", tt.err, got, tt.want)
			}
		})
	}
}

func TestProgressRestartsTheBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) {
			o.MaxAttempts = 4
			o.Backoff = retry.BackoffFunc(func(n int, _ error) (time.Duration, error) { return time.Duration(n) * time.Second, nil })
		})
		err := r.do(t.Context(), errBusy, errBusy, retry.Progress(errThrottle), errBusy)
		var story string
		for _, e := range r.events {
			story += fmt.Sprint(e.Class, " ", e.Delay, "; ")
		}
		var stop *retry.Error
		if want := "transient 1s; transient 2s; throttle 1s; transient 2s; transient 3s; transient 0s; "; story != want {
			t.Errorf("got %s, want %s", story, want)
		}
		if !errors.As(err, &stop) || stop.Attempts != 6 {
			t.Errorf("got %v, want a stop after 6 attempts", err)
		}
	})
}

func TestWithSharesTheQuotaAndWhatIsKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		parent := r.Standard
		takeDown(parent)
		r.Standard = parent.With(func(o *retry.StandardOptions) { o.MaxAttempts, o.RateLimiter = o.MaxAttempts+2, ratelimit.None })
		wantStop(t, r.do(t.Context(), errBusy), retry.AttemptsSpent)
		r.want(t, 5, 400-4*14)
		if e := r.events[len(r.events)-4]; e.Name != "db" || e.Held == 0 {
			t.Errorf("the first retry's event is %+v", e)
		}
		if parent.MaxAttempts() != 3 {
			t.Errorf("the parent has %d attempts", parent.MaxAttempts())
		}
	})
}

func TestDecideLeavesQueueingToWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = time.Hour })
		_, _ = quota.GetToken(t.Context(), 500)
		r, start := newRig(func(o *retry.StandardOptions) { o.RateLimiter = quota }), time.Now()
		call := r.Begin(t.Context())
		if again, _ := call.Decide(errBusy, retry.ReplaySafe); !again {
			t.Fatal("Decide stopped the call")
		}
		if time.Since(start) != 0 || len(r.events) != 0 {
			t.Fatalf("Decide took %v, with %d events", time.Since(start), len(r.events))
		}
		for range 2 { // the second changes nothing
			if err := call.Wait(); err != nil {
				t.Fatal(err)
			}
			if time.Since(start) != 15*time.Second || len(r.events) != 1 {
				t.Errorf("Wait took %v, with %d events", time.Since(start), len(r.events))
			}
		}
	})
}

func TestReplayIfRejected(t *testing.T) {
	for _, tt := range []struct {
		err  error
		want bool
	}{
		{errBusy, false}, {errThrottle, true}, {retry.Mark(errFatal, retry.Conflict), true},
		{retry.After(errFatal, time.Second), false}, {retry.After(errThrottle, time.Second), true},
	} {
		call := newRig().Begin(t.Context())
		if again, _ := call.Decide(tt.err, retry.ReplayIfRejected); again != tt.want {
			t.Errorf("%#v: retried is %v", tt.err, again)
		}
	}
}

// fanOut makes n calls at once through a quota with MaxWait, and returns how long they took.
func fanOut(t *testing.T, n int, op func(attempt int, since time.Duration) error) time.Duration {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts = math.MaxInt
		o.RateLimiter = ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.MaxWait = time.Hour })
	})
	var (
		wg    sync.WaitGroup
		lost  atomic.Int64
		start = time.Now()
	)
	for range n {
		wg.Go(func() {
			attempt := 0
			_, err := retry.Do(t.Context(), r, func(context.Context) (int, error) {
				attempt++
				return 0, op(attempt, time.Since(start))
			})
			if err != nil {
				lost.Add(1)
			}
		})
	}
	wg.Wait()
	t.Logf("%d calls took %v", n, time.Since(start))
	if lost.Load() > 0 {
		t.Errorf("%d calls were lost", lost.Load())
	}
	return time.Since(start)
}

func TestAHintRunsFromTheResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		took := fanOut(t, 2000, func(attempt int, since time.Duration) error {
			time.Sleep(10 * ms)
			if attempt == 1 {
				return retry.After(errBusy, 30*time.Second)
			}
			if since < 30*time.Second {
				t.Errorf("a retry came after %v", since)
			}
			return nil
		})
		if took > 45*time.Second {
			t.Error("the hint was waited out again after the queue")
		}
	})
}

func TestAQueueOfSlowRetriesSpeedsUp(t *testing.T) {
	for _, outage := range []time.Duration{2 * time.Second, 10 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			took := fanOut(t, 1000, func(_ int, since time.Duration) error {
				time.Sleep(time.Second)
				if since < outage {
					return errBusy
				}
				return nil
			})
			if took > outage+73*time.Second { // the trickle alone would need 167 s
				t.Error("the queue did not earn")
			}
		})
	}
}

func TestJitterFitsTheDeadline(t *testing.T) {
	for deadline, err := range map[time.Duration]error{
		10 * time.Second: retry.After(errBusy, 9*time.Second), 300 * ms: errThrottle, 20 * ms: errBusy,
	} {
		synctest.Test(t, func(t *testing.T) {
			for range 200 {
				r := newRig(func(o *retry.StandardOptions) { o.Backoff = nil })
				ctx, cancel := context.WithTimeout(t.Context(), deadline)
				if err := r.do(ctx, err, nil); err != nil {
					t.Error(err)
				}
				cancel()
			}
		})
	}
}

func TestRetriesDoNotCrowdUpAgainstTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) {
			o.Backoff, o.MaxAttempts, o.RateLimiter = nil, math.MaxInt, ratelimit.None
		})
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		wantStop(t, r.do(ctx, errBusy), retry.Deadline)
		if r.calls > 20 {
			t.Errorf("%d attempts", r.calls)
		}
	})
}
