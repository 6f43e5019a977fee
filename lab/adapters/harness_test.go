package adapters

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A reply is how the server meets one attempt. Each adapter puts it in its own protocol.
type reply struct {
	status  int           // of HTTP, if err is nil
	hint    time.Duration // with status
	refused bool          // with status: the server says not to retry

	err error // an error of the network or of the user's own code, in place of an answer

	after time.Duration // how long it takes
	deaf  bool          // it takes that long even if the attempt's context ends
}

var (
	ok        = reply{status: http.StatusOK}
	busy      = reply{status: http.StatusServiceUnavailable}
	throttled = reply{status: http.StatusTooManyRequests}
	notFound  = reply{status: http.StatusNotFound}
	hang      = reply{status: http.StatusOK, after: time.Hour}
)

// A server plays a script, whose last reply repeats.
type server struct {
	mu       sync.Mutex
	script   []reply
	requests int
}

// serve returns the reply to an attempt, when it is due. If ctx ends first, that is its err.
func (s *server) serve(ctx context.Context) reply {
	s.mu.Lock()
	s.requests++
	r := s.script[min(s.requests, len(s.script))-1]
	s.mu.Unlock()
	if r.deaf || r.after == 0 {
		time.Sleep(r.after)
		return r
	}
	select {
	case <-time.After(r.after):
		return r
	case <-ctx.Done():
		return reply{err: ctx.Err()}
	}
}

// An adapter makes one idempotent call to s under r, and returns the caller's error. A
// response that is not a success is an error too.
type adapter func(ctx context.Context, t *testing.T, r *retry.Standard, s *server) error

// A scenario is one call. Its retryer backs off for 1 s, and its quota holds 400 of 500
// tokens, so that both gains and losses show.
type scenario struct {
	name    string
	script  []reply
	options func(*retry.StandardOptions)

	deadline, cancelAfter time.Duration // of the call's context, unless 0

	// meanwhile, if set, is other traffic through the same retryer. It starts before the call
	// and runs until ctx ends.
	meanwhile func(ctx context.Context, r *retry.Standard)

	want   result
	slack  time.Duration        // how much longer than want the call may take
	except map[string]exception // by adapter
}

// An exception says why an adapter differs, and what it gives instead. Without a want, the
// scenario cannot arise under that adapter.
type exception struct {
	why  string
	want *result
}

// A result is all that a user can see of a call.
type result struct {
	Requests int
	Err      string // "" for nil, "fatal" for an error returned as it is, or the Reason
	Events   string
	Balance  uint
	Took     time.Duration
	GaveUp   bool // by retry.Watch
}

type fixedBackoff time.Duration

func (b fixedBackoff) BackoffDelay(int, error) (time.Duration, error) { return time.Duration(b), nil }

type underTestKey struct{}

func (sc scenario) play(t *testing.T, call adapter) (got result) {
	quota := ratelimit.NewTokenRateLimit(500)
	_, _ = quota.GetToken(t.Context(), 100)
	var events []string
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.Backoff = quota, fixedBackoff(time.Second)
		o.Observe = func(ctx context.Context, e retry.Event) {
			if ctx.Value(underTestKey{}) != nil {
				events = append(events, describe(e))
			}
		}
		if sc.options != nil {
			sc.options(o)
		}
	})
	if sc.meanwhile != nil {
		go sc.meanwhile(t.Context(), r)
		synctest.Wait()
	}

	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), underTestKey{}, true))
	defer cancel()
	if sc.cancelAfter > 0 {
		defer time.AfterFunc(sc.cancelAfter, cancel).Stop()
	}
	if sc.deadline > 0 {
		var release context.CancelFunc
		ctx, release = context.WithTimeout(ctx, sc.deadline)
		defer release()
	}
	ctx, gaveUp := retry.Watch(ctx)
	s, start := &server{script: sc.script}, time.Now()
	err := call(ctx, t, r, s)

	s.mu.Lock()
	defer s.mu.Unlock()
	got = result{Requests: s.requests, Events: strings.Join(events, "; "), Balance: quota.Remaining(), Took: time.Since(start), GaveUp: gaveUp()}
	if stop, stopped := errors.AsType[*retry.Error](err); stopped {
		got.Err = stop.Reason.String()
		if stop.Attempts != s.requests {
			t.Errorf("the error counts %d attempts, and the server %d", stop.Attempts, s.requests)
		}
	} else if err != nil {
		got.Err = "fatal"
	}
	return got
}

// describe gives an event as "attempt outcome", and then whatever else is of note.
func describe(e retry.Event) string {
	text := fmt.Sprint(e.Attempt, " ", e.Outcome)
	if e.Outcome == retry.Retrying {
		text += fmt.Sprint(" ", e.Class, " ", e.Cost)
	}
	if e.Reason != 0 {
		text += " " + e.Reason.String()
	}
	if e.Held > 0 {
		text += fmt.Sprint(" held ", e.Held)
	}
	if e.Unsent {
		text += " unsent"
	}
	return text
}

// check plays each scenario through one adapter. A hint is spread by up to a fifth, so a call
// with one may take that much longer.
func check(t *testing.T, name string, call adapter) {
	checkPanics(t, call)
	for _, sc := range scenarios() {
		want := sc.want
		if e, differs := sc.except[name]; differs {
			if e.why == "" {
				t.Errorf("%s: an exception without a reason", sc.name)
			}
			if e.want == nil {
				continue
			}
			want = *e.want
		}
		t.Run(sc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				got := sc.play(t, call)
				if extra := got.Took - want.Took; want.Took > 0 && extra > 0 && extra < sc.script[0].hint/5+sc.slack {
					got.Took = want.Took
				}
				if diff := cmp.Diff(want, got); diff != "" {
					t.Errorf("-want +got:\n%s", diff)
				}
			})
		})
	}
}
