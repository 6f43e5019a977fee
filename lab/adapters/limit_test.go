package adapters

import (
	"context"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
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
	// rival asks for a slot while the call's first attempt is under way, and keeps it for 10 s.
	rival := func(ctx context.Context, r *retry.Standard) {
		_ = pause.For(ctx, 50*ms)
		call := r.Begin(ctx)
		defer call.Abandon()
		_ = pause.For(ctx, 10*second)
	}
	// keepsSlot is a row whose retry goes a backoff after the failure, although the rival waits.
	keepsSlot := func(what string, failure reply, want result) scenario {
		failure.after = max(failure.after, 100*ms)
		behindRival := want
		behindRival.Took = 50*ms + 10*second
		return scenario{
			name: "MaxInFlight: a call keeps its slot after " + what, script: []reply{failure, ok}, options: one, meanwhile: rival,
			want:   want,
			except: map[string]exception{"gRPC stream": {"an open stream has no slot, so its retry queues again", &behindRival}},
		}
	}
	slowConflict := conflict
	slowConflict.after = 100 * ms
	adaptive := func(o *retry.StandardOptions) { o.Adaptive, o.AttemptTimeout, o.MaxHold = true, 2*second, 0 }
	return []scenario{keepsSlot(
		"a 503", busy, result{2, "", "1 retrying transient 14; 2 succeeded", 400, 1100 * ms, false},
	), keepsSlot(
		"a throttle", throttled, result{2, "", "1 retrying throttle 5; 2 succeeded", 400, 1100 * ms, false},
	), keepsSlot(
		"a reset", reset, result{2, "", "1 retrying transient 14; 2 succeeded", 400, 1100 * ms, false},
	), keepsSlot(
		"a timeout", hang, result{2, "", "1 retrying transient 14; 2 succeeded", 400, 3 * second, false},
	), {
		name: "MaxInFlight: a free retry gives up its slot", script: []reply{slowConflict, ok}, options: one, meanwhile: rival,
		want: result{2, "", "1 retrying conflict 0; 2 succeeded", 401, 100*ms + 10*second, false},
		except: map[string]exception{"gRPC stream": {
			"an open stream has no slot, so the rival gets it sooner",
			&result{2, "", "1 retrying conflict 0; 2 succeeded", 401, 50*ms + 10*second, false},
		}},
	}, {
		name: "MaxInFlight: the wait for a slot is outside AttemptTimeout", script: []reply{ok}, options: one,
		meanwhile: occupy(1, 5*second),
		want:      result{1, "", "1 succeeded", 401, 5 * second, false},
	}, {
		name: "MaxInFlight: one slot serves all the attempts of a call", script: []reply{busy, hang, ok}, options: one,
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
