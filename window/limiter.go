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
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"reflect"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/guard"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/saturate"
)

// Options configures a [Limiter]. Negative durations count as zero.
type Options struct {
	// Weighted picks the counting rule. By default a window has 20 buckets and the
	// weight is 1: no span of the window's length ever holds more than the limit,
	// and a greedy caller gets 95% of the rate.
	//
	// With Weighted a window is one bucket, and the previous one counts by the share
	// that still overlaps. That gives the full rate from two counters, but a burst
	// before a boundary can put nearly twice the limit into one span.
	Weighted bool

	// MaxWait is the longest that Wait and Do wait for room. The default is 60 s.
	MaxWait time.Duration

	// Between tries, Wait pauses for at least PollInterval, plus up to MaxJitter.
	// The defaults are 100 ms and 50 ms.
	PollInterval, MaxJitter time.Duration

	// StoreTimeout is how long a silent store is waited for. A store that is still
	// working through a queue of calls is not silent. The default is 250 ms, and 0
	// waits without limit.
	StoreTimeout time.Duration

	// FallbackLimit is this process's own limit while the store is down. The default,
	// math.MaxUint, allows everything, and 0 refuses everything.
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

	store Store
	guard *guard.Guard
	// local is the store's table if that is a MemoryStore, which needs no guard,
	// and otherwise the fallback.
	local *table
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
		MaxWait:       time.Minute,
		PollInterval:  100 * time.Millisecond,
		MaxJitter:     50 * time.Millisecond,
		StoreTimeout:  250 * time.Millisecond,
		FallbackLimit: math.MaxUint,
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
		l.local = store.table(l.rule)
	default:
		l.guard = guard.New(max(o.StoreTimeout, 0), cmp.Or(o.Logger, slog.Default()))
		if o.FallbackLimit != math.MaxUint {
			l.local = NewMemoryStore().table(l.rule)
		}
	}
	return l, nil
}

// Allow takes cost from key's window if there is room, and does not wait for any.
//
// A refusal is not an error, and nor is a store that fails. The errors are ctx's, and
// [budget.ErrTooCostly] for a cost above the limit.
func (l *Limiter) Allow(ctx context.Context, key string, cost uint) (Decision, error) {
	switch err := ctx.Err(); {
	case err != nil:
		return Decision{}, err
	case l.store == nil:
		return Decision{Allowed: true, Remaining: l.rule.Limit}, nil
	case cost > l.rule.Limit:
		return Decision{}, budget.ErrTooCostly
	case l.guard == nil:
		return l.local.take(key, l.rule.Limit, cost), nil
	}
	return l.ask(ctx, key, cost)
}

// An answer is a healthy store's, which may still be an error.
type answer struct {
	decision Decision
	err      error
}

func (l *Limiter) ask(ctx context.Context, key string, cost uint) (Decision, error) {
	take := func(ctx context.Context) (answer, error) {
		req := l.rule
		req.Key, req.Cost = key, cost
		d, err := l.store.Take(ctx, req)
		if errors.Is(err, ErrContended) || errors.Is(err, budget.ErrTooCostly) {
			return answer{err: err}, nil
		}
		return answer{decision: d}, err
	}
	const maxSpread = 20 * time.Millisecond
	for began, spread := time.Now(), 100*time.Microsecond; ; spread = min(2*spread, maxSpread) {
		a, err := guard.Call(ctx, l.guard, take)
		switch {
		case err != nil && ctx.Err() != nil:
			return Decision{}, ctx.Err()
		case err != nil:
			return l.fallBack(key, cost), nil
		case !errors.Is(a.err, ErrContended):
			return a.decision, a.err
		case l.opts.StoreTimeout > 0 && time.Since(began)+spread >= l.opts.StoreTimeout:
			// The store is healthy, so failing open would break the limit for nothing.
			return Decision{RetryAfter: maxSpread}, nil
		}
		if err := pause.For(ctx, pause.Jitter(spread)); err != nil {
			return Decision{}, err
		}
	}
}

func (l *Limiter) fallBack(key string, cost uint) (d Decision) {
	switch limit := l.opts.FallbackLimit; {
	case limit == math.MaxUint:
		d = Decision{Allowed: true, Remaining: l.rule.Limit}
	case cost > limit: // only the store's return can help
		d.RetryAfter = guard.ProbeInterval
	default:
		d = l.local.take(key, limit, cost)
	}
	d.Degraded = true
	return d
}

// Wait takes cost from key's window when there is room. Waiters are in no order.
//
// As soon as it knows that the wait is longer than MaxWait, it fails with a
// [budget.ExhaustedError]. If the wait would pass ctx's deadline, that error also
// matches context.DeadlineExceeded. Its other errors are those of Allow.
func (l *Limiter) Wait(ctx context.Context, key string, cost uint) error {
	d, err := l.Allow(ctx, key, cost)
	if d.Allowed || err != nil {
		return err
	}
	for began := time.Now(); !d.Allowed && err == nil; d, err = l.Allow(ctx, key, cost) {
		left := max(l.opts.MaxWait, 0) - time.Since(began)
		if d.RetryAfter > left {
			return budget.ExhaustedError{RetryAfter: d.RetryAfter}
		}
		if pause.Outlasts(ctx, d.RetryAfter) {
			return fmt.Errorf("%w: %w", budget.ExhaustedError{RetryAfter: d.RetryAfter}, context.DeadlineExceeded)
		}
		wait := min(left, saturate.AddDuration(max(d.RetryAfter, l.opts.PollInterval, 0), pause.Jitter(l.opts.MaxJitter)))
		if pause.Outlasts(ctx, wait) { // politeness must not cost the call
			wait = d.RetryAfter
		}
		if err := pause.For(ctx, wait); err != nil {
			return err
		}
	}
	return err
}

// Do waits for room for one call, as Wait does, then runs op exactly once and returns
// its error untouched.
func (l *Limiter) Do(ctx context.Context, key string, op func(context.Context) error) error {
	if err := l.Wait(ctx, key, 1); err != nil {
		return err
	}
	return op(ctx)
}
