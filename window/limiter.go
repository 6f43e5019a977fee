// Package window limits calls to a count in a sliding window of time, for each key,
// in one process or across many.
//
// Time is cut into fixed buckets on the Unix clock. The count is the buckets inside
// the window, plus the one that is sliding out of it times a weight. A call is allowed
// when count + cost <= limit, and a refusal adds nothing.
//
// The counts live in a [Store]: a [MemoryStore], or Redis or Memcached through the
// module github.com/retryquota/retryquota/stores.
package window

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"time"

	"github.com/retryquota/retryquota/budget"
)

// Options configures a [Limiter]. Negative durations count as zero.
type Options struct {
	// Weighted picks the counting rule. By default a window has 20 buckets and the
	// weight is 1: no span of the window's length ever holds more than the limit,
	// and a greedy caller gets 95% of the rate, since a call leaves it up to 5% late.
	//
	// With Weighted a window is one bucket, and the previous one counts by the share
	// that still overlaps. That gives the full rate from two counters, but a burst
	// before a boundary can put nearly twice the limit into one span.
	Weighted bool

	// MaxWait is the longest that Wait and Do wait for room. The default is 2 min, in
	// which a full window of one minute empties under either rule.
	MaxWait time.Duration

	// After a refusal, the first of a key's waiters pauses for at least PollInterval, plus
	// up to MaxJitter. The defaults are a 20th and a 40th of the window, and at most
	// 100 ms and 50 ms.
	PollInterval, MaxJitter time.Duration

	// StoreTimeout is how long a silent store is waited for. With time to connect and to
	// queue, as in [storeguard.New], a call waits at most five times that. The default is
	// 250 ms, and 0 waits without limit.
	StoreTimeout time.Duration

	// FallbackLimit is this process's own limit while the store fails. The default is the
	// limit itself. math.MaxUint allows everything, and 0 refuses everything.
	//
	// Within that limit, a key starts from the room that the store last reported, and regains
	// the rest evenly, at the limit's rate. After a refusal, that begins when its wait is over.
	// A Limiter remembers this for 10,000 keys, preferring those with least room. Others start full.
	// What it allows meanwhile is counted as in a [MemoryStore].
	FallbackLimit uint

	// Logger gets one warning when the store starts to fail, and one line when it is back.
	// The default, also for nil, is slog.Default().
	Logger *slog.Logger
}

// maxPer keeps the arithmetic on Unix nanoseconds far from overflow.
const maxPer = 10 * 366 * 24 * time.Hour

// A Limiter allows each key a limit in any window. It is safe for concurrent use.
// Make one with [New].
type Limiter struct {
	opts Options
	rule Request // without Key and Cost

	store  Store
	memory *table  // set if the store is a MemoryStore
	remote *remote // set for any other store

	lines lines
}

// New returns a Limiter that allows each key limit calls in any span of per, which is
// at most ten years. A nil store turns limiting off.
func New(store Store, limit uint, per time.Duration, optFns ...func(*Options)) (*Limiter, error) {
	if limit == 0 {
		return nil, errors.New("window: limit must be at least 1")
	}
	if per <= 0 || per > maxPer {
		return nil, fmt.Errorf("window: per is %v, and must be above zero and at most ten years", per)
	}
	o := Options{
		MaxWait:       2 * time.Minute,
		PollInterval:  min(per/20, 100*time.Millisecond),
		MaxJitter:     min(per/40, 50*time.Millisecond).Truncate(time.Millisecond), // timers are no finer
		StoreTimeout:  250 * time.Millisecond,
		FallbackLimit: limit,
		Logger:        slog.Default(),
	}
	for _, fn := range optFns {
		fn(&o)
	}
	// A nil *redisstore.Store is as natural a way to say "no store" as a plain nil.
	if v := reflect.ValueOf(store); v.Kind() == reflect.Pointer && v.IsNil() {
		store = nil
	}
	l := &Limiter{opts: o, rule: Request{Limit: limit, Per: per, Weighted: o.Weighted}, store: store}
	switch store := store.(type) {
	case nil:
	case *MemoryStore:
		l.memory = store.table(l.rule)
	default:
		l.remote = newRemote(store, l.rule, o)
	}
	return l, nil
}

// Allow takes cost from key's window if there is room, and does not wait for any.
//
// A refusal is not an error, and nor is a store that fails. The errors are ctx's, and
// [budget.ErrTooCostly] for a cost above the limit. If ctx ends during a round trip, the
// store may have counted the cost.
func (l *Limiter) Allow(ctx context.Context, key string, cost uint) (Decision, error) {
	switch err := ctx.Err(); {
	case err != nil:
		return Decision{}, err
	case l.store == nil:
		return Decision{Allowed: true, Remaining: l.rule.Limit}, nil
	case cost > l.rule.Limit:
		return Decision{}, budget.ErrTooCostly
	case l.memory != nil:
		return l.memory.take(key, l.rule.Limit, cost), nil
	}
	return l.remote.take(ctx, key, cost)
}

// Do waits for room for one call, as Wait does, then runs op exactly once and returns
// its error untouched.
func (l *Limiter) Do(ctx context.Context, key string, op func(context.Context) error) error {
	if err := l.Wait(ctx, key, 1); err != nil {
		return err
	}
	return op(ctx)
}
