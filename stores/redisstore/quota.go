package redisstore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/storeguard"
)

// QuotaOptions configures a [Quota]. Negative durations count as zero.
type QuotaOptions struct {
	// ElasticOptions has its usual defaults, and applies to the fleet as a whole.
	// Give every process the same. Amounts are capped at 2^40.
	ratelimit.ElasticOptions

	// FlushInterval is the longest that a deposit or a refund waits to be sent. The
	// default is 100 ms.
	FlushInterval time.Duration

	// StoreTimeout is how long a silent server is waited for, plus time to connect as
	// in [storeguard.New]. The default is 250 ms, and 0 waits without limit.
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
	guard  *storeguard.Guard
	local  *ratelimit.Elastic

	flushInterval time.Duration
	flushTimer    *time.Timer
	flushDue      atomic.Bool   // flushTimer is running, or its flush is about to start
	flushing      chan struct{} // a lock that the background flush holds

	closed    atomic.Bool
	closeOnce func() error

	maxWait time.Duration
	line    line
}

// NewQuota returns this process's handle on the quota named key. It does not contact
// the server. client must not be nil, and stays the caller's to close, after the Quota.
func NewQuota(client redis.UniversalClient, key string, optFns ...func(*QuotaOptions)) *Quota {
	mustHave(client)
	o := QuotaOptions{FlushInterval: 100 * time.Millisecond, StoreTimeout: 250 * time.Millisecond, Logger: slog.Default()}
	// optFns run inside NewElastic, so that they see its defaults.
	local := ratelimit.NewElastic(func(elastic *ratelimit.ElasticOptions) {
		o.ElasticOptions = *elastic
		for _, fn := range optFns {
			fn(&o)
		}
		*elastic = o.ElasticOptions
		elastic.MaxWait = 0 // Quota does the waiting, so that it sees the server return
	})
	q := &Quota{
		guard:         storeguard.New(o.StoreTimeout, o.Logger),
		local:         local,
		flushInterval: o.FlushInterval,
		flushing:      make(chan struct{}, 1),
		maxWait:       o.MaxWait,
		line:          line{changed: make(chan struct{}, 1)},
	}
	q.ledger = newLedger(client, key, o.ElasticOptions, q.refundUnclaimed)
	q.closeOnce = sync.OnceValue(q.shutDown)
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
	if cost == 0 || ctx.Err() != nil {
		return q.local.GetToken(ctx, cost)
	}
	if q.line.length.Load() == 0 || cost > q.capacity() {
		c := &claim{cost: cost}
		q.ask(ctx, c)
		release, err := q.collect(ctx, c)
		if q.maxWait <= 0 || !q.worthWaiting(err, cost) {
			return release, err
		}
	}
	if err := ratelimit.MayQueue(ctx); err != nil {
		return nil, err
	}
	return q.wait(ctx, cost)
}

func (q *Quota) worthWaiting(err error, cost uint) bool {
	return errors.As(err, new(ratelimit.QuotaExceededError)) && cost <= q.capacity()
}

// ask puts claims to the server. Each must then be collected.
func (q *Quota) ask(ctx context.Context, claims ...*claim) {
	if q.closed.Load() {
		return
	}
	if err := q.submit(ctx, storeguard.Options{}, claims...); err != nil {
		q.flushSoon(q.flushInterval) // the server may have paid for claims that it did not answer
	}
}

func (q *Quota) submit(ctx context.Context, o storeguard.Options, claims ...*claim) error {
	o.Cooperative = true
	_, err := storeguard.Do(ctx, q.guard, o, func(ctx context.Context) (struct{}, error) {
		return q.ledger.submit(ctx, claims...)
	})
	return err
}

// collect returns the server's answer to c, or failing that the local quota's.
func (q *Quota) collect(ctx context.Context, c *claim) (func() error, error) {
	answered := c.settled.Swap(true)
	switch {
	case !answered:
		return q.local.GetToken(ctx, c.cost)
	case !c.granted:
		return nil, ratelimit.QuotaExceededError{Available: c.available, Requested: c.cost}
	}
	return sync.OnceValue(func() error {
		q.refund(uint64(c.cost))
		if q.closed.Load() { // no background flush will come
			_ = q.submit(context.Background(), storeguard.Options{}) // the guard logs a failure
		}
		return nil
	}), nil
}

// refund has tokens sent back. The next round trip carries them, ahead of its claims.
func (q *Quota) refund(tokens uint64) {
	q.ledger.refunds.Add(tokens)
	q.flushSoon(q.flushInterval)
	q.line.signal()
}

// refundUnclaimed is refund from within a round trip, which cannot wait for another.
func (q *Quota) refundUnclaimed(tokens uint64) {
	q.refund(tokens)
	if q.closed.Load() {
		go func() { _ = q.submit(context.Background(), storeguard.Options{}) }()
	}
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
	return narrow(q.ledger.balance.Load())
}

func (q *Quota) capacity() uint {
	if q.isLocal() {
		return q.local.Capacity()
	}
	return narrow(q.ledger.capacity.Load())
}

func (q *Quota) isLocal() bool { return q.guard.Failing("") || q.closed.Load() }

// Flush sends the deposits and refunds made so far, and returns when the server has
// them and no background flush is under way. Call it before the process is frozen, as a
// Lambda is after each invocation.
func (q *Quota) Flush(ctx context.Context) error {
	if err := q.flush(ctx, storeguard.Options{Insist: true}); err != nil {
		q.flushSoon(storeguard.ProbeInterval)
		return fmt.Errorf("redisstore: flushing the quota: %w", err)
	}
	// A background flush that a freeze interrupted would time out, and pass for an outage.
	select {
	case q.flushing <- struct{}{}:
		<-q.flushing
	case <-ctx.Done():
	}
	return nil
}

// Close flushes, and stops all background work. Every call of Close waits for that flush and
// returns its error. From then on the Quota acts as a local Elastic, but releasing a token of
// the fleet's still sends it back, and waits for the round trip.
func (q *Quota) Close() error { return q.closeOnce() }

func (q *Quota) shutDown() error {
	q.closed.Store(true)
	q.flushTimer.Stop()
	return q.Flush(context.Background())
}

func (q *Quota) flush(ctx context.Context, o storeguard.Options) error {
	// While the server fails, a flush of nothing still shows whether it is back.
	if q.ledger.upToDate() && !q.guard.Failing("") {
		return nil
	}
	return q.submit(ctx, o)
}

func (q *Quota) flushSoon(after time.Duration) {
	if !q.flushDue.Load() && !q.closed.Load() && !q.flushDue.Swap(true) {
		q.flushTimer.Reset(after)
	}
}

func (q *Quota) flushInBackground() {
	q.flushing <- struct{}{}
	defer func() { <-q.flushing }()
	q.flushDue.Store(false)
	if q.closed.Load() {
		return
	}
	err := q.flush(context.Background(), storeguard.Options{})
	if err != nil {
		// The local quota has these. Sent later, an outage's worth of them would
		// look like a burst of traffic and raise the fleet's capacity.
		q.ledger.deposits.Store(0)
	}
	if err != nil || q.guard.Failing("") {
		q.flushSoon(storeguard.ProbeInterval)
	}
}
