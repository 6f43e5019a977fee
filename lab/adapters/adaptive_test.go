package adapters

import (
	"context"
	"net/http"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// deafLoop is the exception for a row whose first attempt is not admitted.
func deafLoop(took time.Duration, events string) map[string]exception {
	const why = "a loop over Next learns that it has no turn from Call.Context, which this server does not look at"
	return map[string]exception{"Call": {why, &result{1, "", events, 400, took, false}}}
}

func adaptive() []scenario {
	with := func(change func(*retry.StandardOptions)) func(*retry.StandardOptions) {
		return func(o *retry.StandardOptions) {
			o.Adaptive = true
			change(o)
		}
	}
	on := with(func(*retry.StandardOptions) {})
	hinted := func(hint time.Duration) reply { return reply{status: http.StatusTooManyRequests, hint: hint} }
	// One throttle starts the pacing, with a turn about every 10 ms.
	throttleOnce := func(ctx context.Context, r *retry.Standard) {
		call := r.Begin(ctx)
		_ = call.Final(retry.Mark(context.DeadlineExceeded, retry.Throttle))
	}
	const free = "1 retrying throttle 0; 2 retrying throttle 0; 3 retrying throttle 0; "
	return []scenario{{
		name: "Adaptive: throttles cost no tokens and no attempts", options: on, slack: 200 * ms,
		script: []reply{throttled, throttled, throttled, throttled, ok},
		want:   result{5, "", free + "4 retrying throttle 0; 5 succeeded", 401, 4 * second, false},
	}, {
		name: "Adaptive: throttles count after MaxHint", script: []reply{throttled}, slack: 200 * ms,
		options: with(func(o *retry.StandardOptions) { o.MaxHint = 2500 * ms }),
		want:    result{6, "attempts_spent", free + "4 retrying throttle 5; 5 retrying throttle 5; 6 stopped attempts_spent", 390, 5 * second, true},
	}, {
		name: "Adaptive: other failures count, and a throttled retry is refunded", options: on,
		script: []reply{busy, throttled, busy, busy},
		want: result{
			4, "attempts_spent", "1 retrying transient 14; 2 retrying throttle 0; 3 retrying transient 14; 4 stopped attempts_spent",
			386, 3 * second, true,
		},
	}, {
		name: "Adaptive: one attempt is one request", script: []reply{throttled},
		options: with(func(o *retry.StandardOptions) { o.MaxAttempts = 1 }),
		want:    result{1, "attempts_spent", "1 stopped attempts_spent", 400, 0, false},
	}, {
		name: "Adaptive: a hint delays its call", script: []reply{hinted(30 * second), ok}, options: on,
		want: result{2, "", "1 retrying throttle 0; 2 succeeded", 401, 30 * second, false},
	}, {
		name: "Adaptive: a hint above MaxHint stops its call", script: []reply{hinted(time.Hour)}, options: on,
		want: result{1, "hint_too_long", "1 stopped hint_too_long", 400, 0, false},
	}, {
		name: "Adaptive: a first attempt waits for its turn", script: []reply{ok}, options: on, meanwhile: throttleOnce, slack: ms,
		want: result{1, "", "1 succeeded", 401, 10 * ms, false},
	}, {
		name: "Adaptive: a turn after the deadline is not used", script: []reply{ok}, options: on, meanwhile: throttleOnce,
		deadline: 9 * ms,
		want:     result{0, "deadline", "0 abandoned deadline unsent", 400, 9 * ms, false},
		except:   deafLoop(9*ms, "0 abandoned deadline unsent"),
	}, {
		name: "Adaptive: a call leaves the line when it is canceled", script: []reply{ok}, options: on, meanwhile: throttleOnce,
		cancelAfter: 3 * ms,
		want:        result{0, "canceled", "0 abandoned canceled unsent", 400, 3 * ms, false},
		except:      deafLoop(3*ms, "0 abandoned canceled unsent"),
	}}
}
