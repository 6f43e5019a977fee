package adapters

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"syscall"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

const (
	ms     = time.Millisecond
	second = time.Second
)

var (
	reset    = reply{err: &net.OpError{Op: "read", Net: "tcp", Err: syscall.ECONNRESET}}
	cutOff   = reply{err: fmt.Errorf("reading the answer: %w", io.ErrUnexpectedEOF)}
	unknown  = reply{err: retry.Mark(errors.New("no such key"), retry.Fatal)}
	conflict = reply{err: retry.Mark(errors.New("the row has changed"), retry.Conflict)}
	progress = reply{err: retry.Progress(errors.New("some items are left"))}
)

func scenarios() []scenario {
	return slices.Concat(accounting(), stops(), timeouts(), holding(), adaptive(), limited())
}

// accepted is the exception for a row that ends in a 4xx.
func accepted(want result) map[string]exception {
	return map[string]exception{"HTTP": {"a response that Check accepts is a success", &want}}
}

func accounting() []scenario {
	return []scenario{{
		name: "a first success deposits", script: []reply{ok},
		want: result{1, "", "1 succeeded", 401, 0, false},
	}, {
		name: "a retry that succeeds is refunded", script: []reply{busy, ok},
		want: result{2, "", "1 retrying transient 14; 2 succeeded", 400, second, false},
	}, {
		name: "a retry that fails loses its cost", script: []reply{throttled, busy, ok},
		want: result{3, "", "1 retrying throttle 5; 2 retrying transient 14; 3 succeeded", 395, 2 * second, false},
	}, {
		name: "network faults are transient", script: []reply{reset, cutOff, ok},
		want: result{3, "", "1 retrying transient 14; 2 retrying transient 14; 3 succeeded", 386, 2 * second, false},
	}, {
		name: "a first 404 deposits", script: []reply{notFound},
		want:   result{1, "fatal", "1 failed", 401, 0, false},
		except: accepted(result{1, "fatal", "1 succeeded", 401, 0, false}),
	}, {
		name: "a retry that ends in a 404 is refunded", script: []reply{busy, notFound},
		want:   result{2, "fatal", "1 retrying transient 14; 2 failed", 400, second, false},
		except: accepted(result{2, "fatal", "1 retrying transient 14; 2 succeeded", 400, second, false}),
	}, {
		name: "any other fatal error earns nothing", script: []reply{unknown},
		want: result{1, "fatal", "1 failed", 400, 0, false},
	}, {
		name: "a retry that ends in any other fatal error is refunded", script: []reply{busy, unknown},
		want: result{2, "fatal", "1 retrying transient 14; 2 failed", 400, second, false},
	}, {
		name: "conflicts are free, deposit once, and use up attempts", script: []reply{conflict},
		want: result{3, "attempts_spent", "1 retrying conflict 0; 2 retrying conflict 0; 3 stopped attempts_spent", 401, 2 * second, true},
	}, {
		name: "a retry that ends in a conflict is refunded", script: []reply{busy, conflict, ok},
		want: result{3, "", "1 retrying transient 14; 2 retrying conflict 0; 3 succeeded", 400, 2 * second, false},
	}, {
		name: "an empty quota allows a retry after a conflict", script: []reply{conflict, ok},
		options: func(o *retry.StandardOptions) { o.RateLimiter = new(ratelimit.TokenRateLimit) },
		want:    result{2, "", "1 retrying conflict 0; 2 succeeded", 400, second, false},
	}, {
		name: "progress is free, and uses up no attempts", script: []reply{progress, progress, progress, ok},
		want: result{4, "", "1 retrying transient 0; 2 retrying transient 0; 3 retrying transient 0; 4 succeeded", 401, 3 * second, false},
	}, {
		name: "progress restarts the count of attempts", script: []reply{busy, busy, progress, busy, ok},
		want: result{5, "", "1 retrying transient 14; 2 retrying transient 14; 3 retrying transient 0; 4 retrying transient 14; 5 succeeded", 386, 4 * second, false},
	}}
}

func stops() []scenario {
	oneAttempt := func(o *retry.StandardOptions) { o.MaxAttempts = 1 }
	hinted := func(hint time.Duration) reply { return reply{status: http.StatusServiceUnavailable, hint: hint} }
	refusing := reply{status: http.StatusServiceUnavailable, refused: true}
	return []scenario{{
		name: "the last attempt buys no retry", script: []reply{busy},
		want: result{3, "attempts_spent", "1 retrying transient 14; 2 retrying transient 14; 3 stopped attempts_spent", 372, 2 * second, true},
	}, {
		name: "one attempt by choice is not giving up", script: []reply{busy}, options: oneAttempt,
		want: result{1, "attempts_spent", "1 stopped attempts_spent", 400, 0, false},
	}, {
		name: "one attempt is one request, even with progress", script: []reply{progress}, options: oneAttempt,
		want: result{1, "attempts_spent", "1 stopped attempts_spent", 401, 0, false},
	}, {
		name: "the quota refuses", script: []reply{busy},
		options: func(o *retry.StandardOptions) { o.RetryCost = 401 },
		want:    result{1, "quota_exceeded", "1 stopped quota_exceeded", 400, 0, false},
	}, {
		name: "a hint is waited out", script: []reply{hinted(30 * second), ok},
		want: result{2, "", "1 retrying transient 14; 2 succeeded", 400, 30 * second, false},
	}, {
		name: "a hint just short of the deadline is waited out", script: []reply{hinted(9 * second), ok}, deadline: 9*second + 10*ms,
		want: result{2, "", "1 retrying transient 14; 2 succeeded", 400, 9 * second, false},
	}, {
		name: "a hint is too long", script: []reply{hinted(time.Hour)},
		want: result{1, "hint_too_long", "1 stopped hint_too_long", 400, 0, false},
	}, {
		name: "the server says not to retry", script: []reply{refusing},
		want: result{1, "server_refused", "1 stopped server_refused", 400, 0, true},
	}, {
		name: "a call of one attempt passes the server's word on", script: []reply{refusing}, options: oneAttempt,
		want: result{1, "attempts_spent", "1 stopped attempts_spent", 400, 0, true},
	}, {
		name: "a call that is canceled during its backoff is refunded", script: []reply{busy}, cancelAfter: 300 * ms,
		want: result{1, "canceled", "1 retrying transient 14; 1 abandoned canceled unsent", 400, 300 * ms, false},
	}, {
		name: "a retry that is canceled under way loses its cost", script: []reply{busy, hang}, cancelAfter: 2 * second,
		want: result{2, "canceled", "1 retrying transient 14; 2 stopped canceled", 386, 2 * second, true},
	}, {
		name: "a backoff would pass the deadline", script: []reply{busy}, deadline: 1500 * ms,
		want: result{2, "deadline", "1 retrying transient 14; 2 stopped deadline", 386, second, true},
	}}
}

func timeouts() []scenario {
	timeout := func(o *retry.StandardOptions) { o.AttemptTimeout = 2 * second }
	return []scenario{{
		name: "the caller's deadline passes during an attempt", script: []reply{hang}, deadline: second,
		want: result{1, "deadline", "1 stopped deadline", 400, second, false},
	}, {
		name: "the caller's deadline comes before AttemptTimeout", script: []reply{hang}, options: timeout, deadline: second,
		want: result{1, "deadline", "1 stopped deadline", 400, second, false},
	}, {
		name: "AttemptTimeout ends an attempt", script: []reply{hang, ok}, options: timeout,
		want: result{2, "", "1 retrying transient 14; 2 succeeded", 400, 3 * second, false},
	}, {
		name: "a client's own error at AttemptTimeout is a timeout", options: timeout,
		script: []reply{{err: errors.New("out of time"), after: 2 * second, deaf: true}, ok},
		want:   result{2, "", "1 retrying transient 14; 2 succeeded", 400, 3 * second, false},
	}, {
		name: "a 400 after AttemptTimeout is still an answer", options: timeout,
		script: []reply{{status: http.StatusBadRequest, after: 3 * second, deaf: true}},
		want:   result{1, "fatal", "1 failed", 401, 3 * second, false},
		except: map[string]exception{
			"gRPC":        {why: "grpc-go drops an answer that comes after its context has ended"},
			"gRPC stream": {why: "likewise"},
		},
	}}
}

// others is traffic of one attempt every 10 ms, which fails for length. It is timed to miss
// the instants at which the call under test acts, and neither pays nor earns.
func others(length time.Duration) func(context.Context, *retry.Standard) {
	return func(ctx context.Context, r *retry.Standard) {
		r = r.With(func(o *retry.StandardOptions) { o.MaxAttempts, o.NoRetryIncrement = 1, 0 })
		start := time.Now()
		for wait := 5 * ms; pause.For(ctx, wait) == nil; wait = 10 * ms {
			_, _ = retry.Do(ctx, r, func(context.Context) (int, error) {
				if time.Since(start) < length {
					return 0, busy.asError()
				}
				return 0, nil
			})
		}
	}
}

func holding() []scenario {
	briefly := func(o *retry.StandardOptions) { o.MaxHold, o.Backoff = 150*ms, fixedBackoff(100*ms) } // less than a probe's interval
	return []scenario{{
		name: "a retry is held until another call succeeds", script: []reply{busy, ok}, meanwhile: others(1100 * ms),
		want: result{2, "", "1 retrying transient 14; 2 succeeded held 105ms", 400, 1105 * ms, false},
	}, {
		name: "a held retry goes as a probe", script: []reply{busy, ok}, meanwhile: others(time.Hour),
		want: result{2, "", "1 retrying transient 14; 2 succeeded held 200ms", 400, 1200 * ms, false},
	}, {
		name: "a lone call saves its last attempt", script: []reply{busy, busy, ok},
		options: func(o *retry.StandardOptions) { o.Backoff = fixedBackoff(100 * ms) },
		want:    result{3, "", "1 retrying transient 14; 2 retrying transient 14; 3 succeeded held 1.8s", 386, 2 * second, false},
	}, {
		name: "a wait that does not fit takes BaseDelay while the dependency is down", meanwhile: others(time.Hour),
		script: []reply{{status: http.StatusServiceUnavailable, hint: time.Hour, after: second}},
		want:   result{1, "hint_too_long", "1 stopped hint_too_long", 400, 1050 * ms, false},
	}, {
		name: "MaxHold 0 holds nothing", script: []reply{busy, ok}, meanwhile: others(time.Hour),
		options: func(o *retry.StandardOptions) { o.MaxHold = 0 },
		want:    result{2, "", "1 retrying transient 14; 2 succeeded", 400, second, false},
	}, {
		name: "a conflict is not held", script: []reply{conflict, ok}, meanwhile: others(time.Hour),
		want: result{2, "", "1 retrying conflict 0; 2 succeeded", 401, second, false},
	}, {
		name: "a retry whose hold runs out is sent", script: []reply{busy}, options: briefly, meanwhile: others(time.Hour),
		want: result{3, "attempts_spent", "1 retrying transient 14; 2 retrying transient 14 held 150ms; 3 stopped attempts_spent", 372, 350 * ms, true},
	}, {
		name: "a retry is held for half of the time to its deadline", script: []reply{busy}, deadline: 1200 * ms, meanwhile: others(time.Hour),
		want: result{2, "deadline", "1 retrying transient 14; 2 stopped deadline held 100ms", 386, 1100 * ms, true},
	}, {
		name: "a held retry is canceled", script: []reply{busy}, cancelAfter: 1100 * ms, meanwhile: others(time.Hour),
		want: result{1, "canceled", "1 retrying transient 14; 1 abandoned canceled held 100ms unsent", 400, 1100 * ms, false},
	}, {
		name: "a held retry cannot pay", script: []reply{{status: http.StatusServiceUnavailable, after: 100 * ms}}, meanwhile: others(time.Hour),
		options: func(o *retry.StandardOptions) { o.RetryCost = 401 },
		want:    result{1, "quota_exceeded", "1 retrying transient 401; 1 stopped quota_exceeded held 2s unsent", 400, 3100 * ms, false},
	}, {
		name: "a refusal takes a backoff in an outage", meanwhile: others(time.Hour),
		script:  []reply{{status: http.StatusServiceUnavailable, after: 3 * second}},
		options: func(o *retry.StandardOptions) { o.RetryCost = 401 },
		want:    result{1, "quota_exceeded", "1 stopped quota_exceeded", 400, 4 * second, false},
	}}
}
