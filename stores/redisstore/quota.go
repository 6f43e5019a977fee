package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/guard"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/token"
	"github.com/retryquota/retryquota/ratelimit"
)

// QuotaOptions configures a [Quota]. Negative durations count as zero.
type QuotaOptions struct {
	// ElasticOptions has its usual defaults, and applies to the fleet as a whole.
	// Give every process the same. Amounts above 2^40 count as that.
	ratelimit.ElasticOptions

	// FlushInterval is the longest that a deposit or a refund waits to be sent. The
	// default is 100 ms.
	FlushInterval time.Duration

	// StoreTimeout is how long a silent server is waited for. The default is 250 ms,
	// and 0 waits without limit.
	StoreTimeout time.Duration

	// Logger gets one warning when the server starts to fail, and one line when it is
	// back. The default, also for nil, is slog.Default().
	Logger *slog.Logger
}

// A Quota is one elastic retry quota for a whole fleet, and a RateLimiter for package
// retry or the AWS SDK. A quota in each process cannot stop short-lived clients, since
// each starts full and exits before it drains.
//
// A retry costs a round trip. A success never waits for one: deposits and refunds are
// sent in batches, so call [Quota.Close] before exiting, and [Quota.Flush] before being
// frozen. While the server is unreachable, a local [ratelimit.Elastic] stands in.
//
// It is safe for concurrent use. Make one with [NewQuota].
type Quota struct {
	ledger *ledger
	guard  *guard.Guard
	local  *ratelimit.Elastic

	flushInterval time.Duration
	flushTimer    *time.Timer
	flushDue      atomic.Bool // flushTimer is running
	closed        atomic.Bool

	maxWait time.Duration
	waiters atomic.Int64
	turn    chan struct{} // full while a waiter is first in line
}

// pollInterval is how often the first waiter asks again.
const pollInterval = 100 * time.Millisecond

// NewQuota returns this process's handle on the quota named key. It does not contact
// the server. client stays the caller's to close, after the Quota.
func NewQuota(client redis.UniversalClient, key string, optFns ...func(*QuotaOptions)) *Quota {
	o := QuotaOptions{FlushInterval: 100 * time.Millisecond, StoreTimeout: 250 * time.Millisecond, Logger: slog.Default()}
	// The options are read in here, which is where Elastic's defaults are to be had.
	local := ratelimit.NewElastic(func(elastic *ratelimit.ElasticOptions) {
		o.ElasticOptions = *elastic
		for _, fn := range optFns {
			fn(&o)
		}
		*elastic = o.ElasticOptions
		elastic.MaxWait = 0 // Quota does the waiting, so that it sees the server return
	})
	q := &Quota{
		ledger:        newLedger(client, key, o.ElasticOptions),
		guard:         guard.New(max(o.StoreTimeout, 0), cmp.Or(o.Logger, slog.Default())),
		local:         local,
		flushInterval: o.FlushInterval,
		maxWait:       o.MaxWait,
		turn:          make(chan struct{}, 1),
	}
	q.flushTimer = time.AfterFunc(time.Hour, q.flushInBackground)
	q.flushTimer.Stop()
	return q
}

// GetToken takes cost tokens, and returns a func that gives them back. Calls of that
// func after the first do nothing. With MaxWait set, this process's callers queue in
// order of arrival.
//
// It takes nothing if it fails: with a [ratelimit.QuotaExceededError], or with an error
// that matches ctx.Err(). A failure of the server is not an error.
func (q *Quota) GetToken(ctx context.Context, cost uint) (func() error, error) {
	if cost == 0 || q.waiters.Load() == 0 || cost > q.capacity() {
		if release, err := q.try(ctx, cost); q.maxWait <= 0 || !q.worthWaiting(err, cost) {
			return release, err
		}
	}
	q.waiters.Add(1)
	defer q.waiters.Add(-1)
	timeout := time.NewTimer(q.maxWait)
	defer timeout.Stop()

	turn, poll := q.turn, (<-chan time.Time)(nil)
	for {
		select {
		case turn <- struct{}{}:
			turn = nil
			defer func() { <-q.turn }()
		case <-poll:
		case <-timeout.C:
			return nil, ratelimit.QuotaExceededError{Available: q.Remaining(), Requested: cost}
		case <-ctx.Done():
			return nil, token.Canceled(ctx.Err())
		}
		if release, err := q.try(ctx, cost); !q.worthWaiting(err, cost) {
			return release, err
		}
		poll = time.After(pollInterval)
	}
}

func (q *Quota) worthWaiting(err error, cost uint) bool {
	return errors.As(err, new(ratelimit.QuotaExceededError)) && cost <= q.capacity()
}

// try asks the server once, or failing that the local quota.
func (q *Quota) try(ctx context.Context, cost uint) (func() error, error) {
	if cost == 0 || ctx.Err() != nil || q.closed.Load() {
		return q.local.GetToken(ctx, cost)
	}
	c := &claim{cost: cost}
	_, _ = guard.Call(ctx, q.guard, func(ctx context.Context) (struct{}, error) {
		defer q.flushRefundsSoon() // of claims that were granted too late
		return q.ledger.submit(ctx, c)
	})
	switch answered := c.settled.Swap(true); {
	case !answered:
		return q.local.GetToken(ctx, cost)
	case !c.granted:
		return nil, ratelimit.QuotaExceededError{Available: c.available, Requested: cost}
	}
	return sync.OnceValue(func() error {
		q.ledger.refunds.Add(uint64(cost))
		q.flushSoon(q.flushInterval)
		return nil
	}), nil
}

// AddTokens deposits v tokens, without waiting for the server. It never fails.
func (q *Quota) AddTokens(v uint) error {
	q.ledger.deposits.Add(min(uint64(v), maxAmount))
	q.flushSoon(q.flushInterval)
	return q.local.AddTokens(v) // so that the stand-in is as large as this process needs
}

// Remaining returns the balance as of the last round trip, or the local quota's while
// that stands in.
func (q *Quota) Remaining() uint {
	if q.isLocal() {
		return q.local.Remaining()
	}
	return saturate.Uint(q.ledger.balance.Load())
}

func (q *Quota) capacity() uint {
	if q.isLocal() {
		return q.local.Capacity()
	}
	return saturate.Uint(q.ledger.capacity.Load())
}

func (q *Quota) isLocal() bool { return q.guard.Failing() || q.closed.Load() }

// Flush sends the deposits and refunds made so far, and returns when the server has
// them. Call it before the process is frozen, as a Lambda is after each invocation.
func (q *Quota) Flush(ctx context.Context) error {
	if _, err := guard.Insist(ctx, q.guard, q.flush); err != nil {
		q.flushSoon(guard.ProbeInterval)
		return fmt.Errorf("redisstore: flushing the quota: %w", err)
	}
	return nil
}

// Close flushes, and stops all background work. From then on the Quota is only the
// local one.
func (q *Quota) Close() error {
	if q.closed.Swap(true) {
		return nil
	}
	q.flushTimer.Stop()
	return q.Flush(context.Background())
}

func (q *Quota) flush(ctx context.Context) (struct{}, error) {
	return q.ledger.submit(ctx, &claim{probe: q.guard.Failing()})
}

func (q *Quota) flushSoon(after time.Duration) {
	if !q.flushDue.Load() && !q.closed.Load() && !q.flushDue.Swap(true) {
		q.flushTimer.Reset(after)
	}
}

func (q *Quota) flushRefundsSoon() {
	if q.ledger.refunds.Load() > 0 {
		q.flushSoon(q.flushInterval)
	}
}

func (q *Quota) flushInBackground() {
	if q.flushDue.Store(false); q.closed.Load() {
		return
	}
	_, err := guard.Call(context.Background(), q.guard, q.flush)
	if err != nil {
		// The local quota has these. Sent later, an outage's worth of them would
		// look like a burst of traffic and raise the fleet's capacity.
		q.ledger.deposits.Store(0)
	}
	if err != nil || q.guard.Failing() {
		q.flushSoon(guard.ProbeInterval)
	}
}
