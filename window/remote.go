package window

import (
	"context"
	"errors"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/storeguard"
)

// A remote is a Store that can fail, with what decides while it does.
type remote struct {
	store Store
	rule  Request // without Key and Cost
	guard *storeguard.Guard

	maxContention time.Duration // 0 for no limit

	fallback *fallback
}

func newRemote(store Store, rule Request, o Options) *remote {
	return &remote{
		store:         store,
		rule:          rule,
		guard:         storeguard.New(o.StoreTimeout, o.Logger),
		maxContention: max(o.StoreTimeout, 0),
		fallback:      newFallback(rule, o.FallbackLimit),
	}
}

// take asks the store, again while it loses races, and falls back if it fails.
func (r *remote) take(ctx context.Context, key string, cost uint) (Decision, error) {
	req := r.rule
	req.Key, req.Cost = key, cost

	const maxSpread = 20 * time.Millisecond
	var firstLoss time.Time // of a race, as ErrContended reports
	began, asking := time.Now(), ctx
	for spread := 100 * time.Microsecond; ; spread = min(2*spread, maxSpread) {
		reportedBefore := r.fallback.reported.Load()
		a, err := r.ask(asking, req)
		switch {
		case err != nil && ctx.Err() != nil:
			return Decision{}, ctx.Err()
		case err != nil:
			return r.fallback.take(key, cost), nil
		case a.err == nil:
			r.fallback.remember(key, cost, a.decision, reportedBefore)
			return a.decision, nil
		case !errors.Is(a.err, ErrContended):
			return Decision{}, a.err
		case firstLoss.IsZero():
			firstLoss = time.Now()
			if maxWait := r.guard.MaxWait(); maxWait > 0 { // all tries together get only one call's time
				var cancel context.CancelFunc
				asking, cancel = context.WithDeadline(ctx, began.Add(maxWait))
				defer cancel()
			}
		case r.maxContention > 0 && time.Since(firstLoss)+spread >= r.maxContention:
			// The store is healthy, so falling back would break the limit for nothing.
			return Decision{RetryAfter: maxSpread}, nil
		}
		if err := pause.For(ctx, pause.Jitter(spread)); err != nil {
			return Decision{}, err
		}
	}
}

// An answer is what a healthy store said. Its error, such as ErrContended, is not a failure of the store.
type answer struct {
	decision Decision
	err      error
}

// ask makes one call through the guard. Its error is a failure of the store, or the end of ctx.
func (r *remote) ask(ctx context.Context, req Request) (answer, error) {
	var o storeguard.Options
	if sharded, ok := r.store.(ShardedStore); ok {
		o.Shard = sharded.Shard(req)
	}
	return storeguard.Do(ctx, r.guard, o, func(ctx context.Context) (answer, error) {
		d, err := r.store.Take(ctx, req)
		if errors.Is(err, ErrContended) || errors.Is(err, budget.ErrTooCostly) {
			return answer{err: err}, nil
		}
		return answer{decision: d}, err
	})
}
