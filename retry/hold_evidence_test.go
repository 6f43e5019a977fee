package retry_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
)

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
