package retry_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// keepFailing has a new call fail every millisecond, until the test ends.
func keepFailing(t *testing.T, r *retry.Standard) {
	quiet := r.With(func(o *retry.StandardOptions) { o.Observe = nil })
	go func() {
		for t.Context().Err() == nil {
			once(quiet, errBusy)
			select {
			case <-t.Context().Done():
			case <-time.After(ms):
			}
		}
	}()
}

func TestADeadlineShortensAHold(t *testing.T) {
	for _, tt := range []struct {
		reason      string
		failing     bool
		least, most time.Duration
	}{
		{"half of the time left while calls fail", true, 160 * ms, 160 * ms},
		{"a 32nd to a 16th of it once none does", false, 9 * ms, 19 * ms},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.Backoff, o.MaxAttempts = every(ms), 2 })
			takeDown(r.Standard)
			if tt.failing {
				keepFailing(t, r.Standard)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 321*ms)
			defer cancel()
			_ = r.do(ctx, errBusy)
			if e := r.events[len(r.events)-1]; e.Held < tt.least || e.Held > tt.most || e.Unsent != tt.failing {
				t.Errorf("%s: %+v", tt.reason, e)
			}
		})
	}
}

// A poller of an empty queue sees nothing but errors such as redis.Nil.
func TestUnknownAnswersShowThatTheDependencyIsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.Backoff = every(ms) })
		errEmpty := errors.New("nil")
		for range 100 {
			_ = r.do(t.Context(), errBusy, errEmpty)
			if held := r.events[len(r.events)-1].Held; held != 0 {
				t.Fatalf("a retry was held for %v", held)
			}
			time.Sleep(10 * ms)
		}
		r.want(t, 2, 400)
	})
}

func TestLeftoverSuccessesDoNotHideAShutdown(t *testing.T) {
	for _, tt := range []struct {
		reason   string
		underWay int // attempts that begin among the failures, and have yet to end
		held     bool
	}{
		{"all new attempts fail", 0, true},
		{"most new attempts are only slow", 40, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(func(o *retry.StandardOptions) { o.Backoff = every(ms) })
			early := r.Begin(t.Context())
			takeDown(r.Standard)
			for range tt.underWay {
				r.Begin(t.Context())
			}
			_ = early.Final(nil)
			_ = r.do(t.Context(), errBusy, nil)
			if held := r.events[len(r.events)-1].Held; held > 0 != tt.held {
				t.Errorf("%s: held for %v", tt.reason, held)
			}
		})
	}
}

func TestARetryQueuesForTokensOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Trickle, o.MaxWait = 0, time.Minute })
		r := newRig(func(o *retry.StandardOptions) { o.RateLimiter, o.Backoff = quota, every(ms) })
		_, _ = quota.GetToken(t.Context(), 500)
		takeDown(r.Standard)
		keepFailing(t, r.Standard)
		time.AfterFunc(time.Second, func() { _ = quota.AddTokens(14) })
		time.AfterFunc(ms, func() { _, _ = quota.GetToken(t.Context(), 14) }) // would take them next

		start := time.Now()
		if err := r.do(t.Context(), errBusy, nil); err != nil || time.Since(start) != time.Second+ms {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}

func TestAWithheldRetryIsReportedIfTheNextOneQueues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quota := ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Tokens, o.Trickle, o.MaxWait = 14, 0, time.Minute })
		r := newRig(func(o *retry.StandardOptions) { o.RateLimiter, o.Backoff, o.MaxHold = quota, every(ms), 100*ms })
		takeDown(r.Standard)
		keepFailing(t, r.Standard)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)

		wantStop(t, r.do(ctx, errBusy), retry.Canceled)
		if e := r.events[len(r.events)-1]; e.Outcome != retry.Stopped || !e.Unsent || e.Held != 100*ms || e.Cost != 0 {
			t.Errorf("the last event was %+v", e)
		}
	})
}
