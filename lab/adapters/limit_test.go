package adapters

import (
	"context"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// limited has the scenarios of MaxInFlight, and of the limit that timeouts set under Adaptive.
func limited() []scenario {
	one := func(o *retry.StandardOptions) { o.MaxInFlight, o.AttemptTimeout = 1, 2*second }
	// occupy takes n slots for d.
	occupy := func(n int, d time.Duration) func(context.Context, *retry.Standard) {
		return func(ctx context.Context, r *retry.Standard) {
			for range n {
				call := r.Begin(ctx)
				time.AfterFunc(d, call.Abandon)
			}
		}
	}
	timeOut := func(n int) func(context.Context, *retry.Standard) {
		return func(ctx context.Context, r *retry.Standard) {
			for range n {
				call := r.Begin(ctx)
				_ = call.Final(context.DeadlineExceeded)
			}
		}
	}
	narrowAndOccupy := func(ctx context.Context, r *retry.Standard) {
		timeOut(6)(ctx, r)
		occupy(4, 3*second)(ctx, r)
	}
	adaptive := func(o *retry.StandardOptions) { o.Adaptive, o.AttemptTimeout, o.MaxHold = true, 2*second, 0 }
	return []scenario{{
		name: "MaxInFlight: the wait for a slot is outside AttemptTimeout", script: []reply{ok}, options: one,
		meanwhile: occupy(1, 5*second),
		want:      result{1, "", "1 succeeded", 401, 5 * second, false},
	}, {
		name: "MaxInFlight: each attempt frees its slot for the next", script: []reply{busy, hang, ok}, options: one,
		want: result{3, "", "1 retrying transient 14; 2 retrying transient 14; 3 succeeded", 386, 4 * second, false},
	}, {
		name: "MaxInFlight: a call waits until its deadline", script: []reply{ok}, options: one,
		meanwhile: occupy(1, 5*second), deadline: second,
		want:   result{0, "deadline", "0 abandoned deadline unsent", 400, second, false},
		except: deafLoop(second, "0 abandoned deadline unsent"),
	}, {
		name: "Adaptive: after six timeouts, a call waits for one of four slots", script: []reply{ok}, options: adaptive,
		meanwhile: narrowAndOccupy,
		want:      result{1, "", "1 succeeded", 401, 3 * second, false},
	}, {
		name: "Adaptive: a slot that leaves no time is not used", script: []reply{ok}, options: adaptive,
		meanwhile: narrowAndOccupy, deadline: 4 * second,
		want:   result{0, "deadline", "0 abandoned deadline unsent", 400, 3 * second, false},
		except: deafLoop(3*second, "0 abandoned deadline unsent"),
	}, {
		name: "Adaptive: the retries of queued timeouts cost attempts, but no tokens", script: []reply{hang}, options: adaptive,
		meanwhile: timeOut(5),
		want:      result{3, "attempts_spent", "1 retrying transient 0; 2 retrying transient 0; 3 stopped attempts_spent", 400, 8 * second, true},
		except: map[string]exception{"gRPC stream": {
			"an open stream has no slot, so only the quota limits its retries",
			&result{3, "attempts_spent", "1 retrying transient 0; 2 retrying transient 14; 3 stopped attempts_spent", 386, 8 * second, true},
		}},
	}}
}
