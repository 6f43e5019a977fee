package redisstore

import (
	"context"
	"errors"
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

	// StoreTimeout is how long a silent server is waited for. With time to connect and to
	// queue, as in [storeguard.New], a call waits at most five times that. The default is
	// 250 ms, and 0 waits without limit.
	StoreTimeout time.Duration

	// Logger gets one warning when the server starts to fail, and one line when it is
	// back. The default, also for nil, is slog.Default().
	Logger *slog.Logger
}

// A Quota is one elastic retry quota for a whole fleet, and a RateLimiter for package
// retry or the AWS SDK. A quota in each process cannot stop short-lived clients, since
// each starts full and exits before it drains. Set MaxWait, or a short restart of the dependency
// drains the fleet's quota and loses calls.
//
// A quota lives on one shard, and a retry costs a round trip to it. A success never waits for one:
// deposits and refunds are sent in batches, so call [Quota.Close] before exiting, and
// [Quota.Flush] before being frozen.
//
// While the server is unreachable, a local [ratelimit.Elastic] stands in. It has paid for this
// process's retries all along, and starts with no more than the server last reported.
//
// Credit that is sent twice is applied once, and the cost of a retry whose reply was lost
// comes back. A process that is killed loses the tokens that it held or had not flushed.
//
// It is safe for concurrent use. Make one with [NewQuota].
type Quota struct {
	ledger *ledger
	guard  *storeguard.Guard
	local  standIn
	tokens uint // local's capacity without deposits

	flushSoon  *alarm        // for new credit
	flushAgain *alarm        // after a failure, which also shows when the server is back
	flushing   chan struct{} // a lock that the background flush holds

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
		guard:    storeguard.New(o.StoreTimeout, o.Logger),
		local:    standIn{Elastic: local},
		flushing: make(chan struct{}, 1),
		tokens:   local.Capacity(),
		maxWait:  o.MaxWait,
		line:     line{changed: make(chan struct{}, 1)},
	}
	q.ledger = newLedger(client, key, o.ElasticOptions, q.settle)
	q.closeOnce = sync.OnceValue(q.shutDown)
	q.flushSoon, q.flushAgain = q.newAlarm(o.FlushInterval), q.newAlarm(storeguard.ProbeInterval)
	return q
}

// GetToken takes cost tokens, and returns a func that gives them back. Calls of that
// func after the first do nothing. With MaxWait set, this process's callers queue in
// order of arrival, and ask every 100 ms.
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
		if q.maxWait <= 0 || !isRefusal(err) {
			return release, err
		}
		// A cost above the capacity can never be paid. But a retryer that has not yet allowed
		// queueing is told to queue all the same, since it then comes back with a lower cost.
		if cost > q.capacity() && ratelimit.MayQueue(ctx) == nil {
			return nil, err
		}
	}
	if err := ratelimit.MayQueue(ctx); err != nil {
		return nil, err
	}
	return q.wait(ctx, cost)
}

func isRefusal(err error) bool { return errors.As(err, new(ratelimit.QuotaExceededError)) }

// ask puts claims to the server. Each must then be collected.
func (q *Quota) ask(ctx context.Context, claims ...*claim) {
	if !q.closed.Load() {
		_ = q.submit(ctx, storeguard.Options{}, claims...) // the guard logs a failure
	}
}

// submit sends claims, and any credit, through the guard.
func (q *Quota) submit(ctx context.Context, o storeguard.Options, claims ...*claim) error {
	_, err := storeguard.Do(ctx, q.guard, o, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, q.ledger.submit(ctx, claims...)
	})
	if err != nil || q.guard.Failing("") {
		q.flushAgain.set() // the server may also have paid for claims that it did not answer
	}
	return err
}

// collect returns the server's answer to c, or failing that the local quota's.
func (q *Quota) collect(ctx context.Context, c *claim) (func() error, error) {
	if answered := c.settled.Swap(true); answered {
		return c.answer.release, c.answer.err
	}
	return q.local.GetToken(ctx, c.cost)
}

// settle answers claims as the script did, from the balance before them, and returns what is left.
func (q *Quota) settle(claims []*claim, balance uint64) uint64 {
	q.local.follow(narrow(balance))
	for _, c := range claims {
		cost := uint64(c.cost)
		if cost > balance {
			c.answer.err = ratelimit.QuotaExceededError{Available: narrow(balance), Requested: c.cost}
			c.settled.Store(true)
			continue
		}
		balance -= cost
		giveBack := q.local.charge(c.cost)
		refund := func() {
			_ = giveBack()
			q.ledger.refunds.Add(cost) // the next round trip carries it, ahead of its claims
			q.flushSoon.set()
			q.line.signal()
		}
		c.answer.release = sync.OnceValue(func() error { refund(); q.flushIfClosed(); return nil })
		if callerLeft := c.settled.Swap(true); callerLeft {
			refund()
			if q.closed.Load() {
				go q.flushIfClosed() // this round trip cannot wait for another
			}
		}
	}
	return balance
}

// flushIfClosed sends a refund for which no background flush will come.
func (q *Quota) flushIfClosed() {
	if q.closed.Load() {
		_ = q.submit(context.Background(), storeguard.Options{}) // the guard logs a failure
	}
}

// AddTokens deposits v tokens, without waiting for the server. It never fails.
func (q *Quota) AddTokens(v uint) error {
	q.ledger.deposits.Add(min(uint64(v), maxAmount))
	q.flushSoon.set()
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

// isLocal reports whether the local quota stands in for the fleet's.
func (q *Quota) isLocal() bool { return q.guard.Failing("") || q.closed.Load() }
