package ratelimit

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/queue"
	"github.com/retryquota/retryquota/internal/refill"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/token"
)

// ElasticOptions configures an [Elastic]. Negative durations count as zero.
type ElasticOptions struct {
	// Tokens is the starting balance and the least capacity. The default is 500.
	Tokens uint

	// Window is how long a deposit keeps the capacity raised. The default is
	// 10 s, and 0 fixes the capacity at Tokens. Deposits expire a tenth of a Window at a
	// time. Without holding, an outage spends the savings in its first second, so a shorter
	// Window lowers that burst, and rides out smaller brownouts.
	Window time.Duration

	// Trickle is the time in which one token comes back by itself. The default
	// is 1 s, and with 0 none does.
	Trickle time.Duration

	// MaxWait is how long GetToken queues for tokens. The default, 0, refuses at
	// once. Set it for work that would rather wait out an outage than fail.
	MaxWait time.Duration
}

// An Elastic is a retry quota that grows with traffic. Its capacity is Tokens plus
// what [Elastic.AddTokens] deposited in the last Window, so a busy client can ride
// out a blip, and an idle one has only Tokens. Refunds and the trickle refill it,
// but never raise its capacity.
//
// In any span of time T, retries that fail can spend at most
//
//	Tokens + deposits from one Window before the span to its end + T/Trickle
//
// tokens, plus those that earlier retries give back during the span.
//
// It is safe for concurrent use, has no goroutine, and is of constant size apart
// from its waiters. Make one with [NewElastic].
type Elastic struct {
	// A deposit needs a date, so that it can expire, but reading the clock on every success
	// would be slow. Deposits therefore gather in undated until they exceed batch. They then get
	// the date of the previous clock read, which can only make them expire early.
	undated atomic.Uint64
	_       [cacheLine]byte // every success writes undated, and only reads the next two
	batch   atomic.Uint64

	// queued says that a caller waits for tokens. Code that adds tokens without mu reads queued
	// afterwards, and serveAndUnlock sets it before it last checks the balance, so no waiter
	// misses tokens.
	queued atomic.Bool

	start   time.Time
	maxWait time.Duration

	mu       sync.Mutex
	bucket   TokenBucket
	tokens   uint          // the least capacity
	now      time.Duration // the last clock read, since start
	savings  savings
	trickle  refill.Drip // off if its Interval is 0
	disabled bool
	waiters  queue.Queue[request]
	alarm    *time.Timer // set only while someone waits
}

const (
	maxBatch  = 1024 // the most tokens that stay undated
	cacheLine = 64
)

// NewElastic returns a quota with a balance of Tokens.
func NewElastic(optFns ...func(*ElasticOptions)) *Elastic {
	o := ElasticOptions{Tokens: 500, Window: 10 * time.Second, Trickle: time.Second}
	for _, fn := range optFns {
		fn(&o)
	}
	e := &Elastic{
		start:   time.Now(),
		maxWait: o.MaxWait,
		tokens:  o.Tokens,
		savings: savings{width: max(o.Window, 0) / savingsSlots},
		trickle: refill.Drip{Amount: 1, Interval: uint64(max(o.Trickle, 0))},
	}
	e.bucket.reshape(o.Tokens, o.Tokens)
	return e
}

// GetToken takes cost tokens, and returns a func that gives them back. Calls of
// that func after the first do nothing. With MaxWait set, callers that cannot be
// paid at once queue in order of arrival, unless cost is above the capacity.
//
// It takes nothing if it fails: with a [QuotaExceededError] when the tokens did
// not come, or with an error that matches ctx.Err() when ctx has ended.
func (e *Elastic) GetToken(ctx context.Context, cost uint) (func() error, error) {
	if err := ctx.Err(); err != nil {
		return nil, token.Canceled(err)
	}
	e.lockAndCatchUp()
	if a, done := e.answerAtOnce(ctx, cost); done {
		e.serveAndUnlock()
		return e.reply(a, cost)
	}
	if err := MayQueue(ctx); err != nil {
		e.serveAndUnlock()
		return nil, err
	}
	w := e.waiters.Join(request{cost: cost})
	e.serveAndUnlock()
	return e.await(ctx, w)
}

// An answer is what became of a request for tokens.
type answer struct {
	granted   bool
	paid      uint // 0 while the quota is off
	available uint
}

// answerAtOnce answers a request that does not have to queue. mu is held.
func (e *Elastic) answerAtOnce(ctx context.Context, cost uint) (a answer, done bool) {
	if e.waiters.Len() > 0 {
		// Only a cost that takes nothing from the waiters may pass them.
		if competes := cost > 0 && cost <= e.bucket.Capacity(); competes {
			return answer{}, false
		}
	}
	a, final := e.try(cost)
	if a.granted || e.maxWait <= 0 {
		return a, true
	}
	// A cost above the capacity can never be paid. But a retryer that has not yet allowed
	// queueing is told to queue all the same, since it then comes back with a lower cost.
	return a, final && MayQueue(ctx) == nil
}

// try pays cost if it can. final is false if waiting might help.
func (e *Elastic) try(cost uint) (a answer, final bool) {
	if e.disabled {
		return answer{granted: true}, true
	}
	a.available, a.granted = e.bucket.Retrieve(cost)
	if a.granted {
		a.paid = cost
	}
	return a, a.granted || cost > e.bucket.Capacity()
}

// reply turns an answer into GetToken's results.
func (e *Elastic) reply(a answer, cost uint) (func() error, error) {
	if !a.granted {
		return nil, QuotaExceededError{Available: a.available, Requested: cost}
	}
	var released atomic.Bool
	return func() error {
		if !released.Swap(true) {
			e.refund(a.paid)
		}
		return nil
	}, nil
}

// refund needs neither mu nor the clock. The balance is the same whether the refund comes before
// or after the trickle and the expiry that are due.
func (e *Elastic) refund(amount uint) {
	e.bucket.Refund(amount)
	if e.queued.Load() {
		e.wake()
	}
}

// AddTokens deposits v tokens, and raises the capacity by as many for one Window.
// It never fails.
func (e *Elastic) AddTokens(v uint) error {
	batch := e.batch.Load()
	if uint64(v) > batch {
		e.lockAndCatchUp()
		defer e.serveAndUnlock()
		e.deposit(v)
		return nil
	}
	undated := e.undated.Add(uint64(v))
	if undated > batch || e.queued.Load() {
		e.wake()
	}
	return nil
}

// Remaining returns the balance.
func (e *Elastic) Remaining() uint {
	e.lockAndCatchUp()
	defer e.serveAndUnlock()
	return e.bucket.Remaining()
}

// Capacity returns Tokens plus the deposits of the last Window.
func (e *Elastic) Capacity() uint {
	e.lockAndCatchUp()
	defer e.serveAndUnlock()
	return e.bucket.Capacity()
}

// Resize changes Tokens, and returns the balance. Shrinking drops the excess, and
// growing adds no tokens.
func (e *Elastic) Resize(tokens uint) uint {
	e.lockAndCatchUp()
	defer e.serveAndUnlock()
	e.tokens = tokens
	return e.fit(0).tokens
}

// SetEnabled turns the quota on or off. While it is off, GetToken refuses nothing
// and charges nothing, and those who were waiting go ahead. Deposits still count.
func (e *Elastic) SetEnabled(on bool) {
	e.lockAndCatchUp()
	defer e.serveAndUnlock()
	e.disabled = !on
}

// lockAndCatchUp takes mu, and brings the quota up to the present.
func (e *Elastic) lockAndCatchUp() {
	now := time.Since(e.start)
	e.mu.Lock()
	e.catchUp(now)
	e.serve()
}

// serveAndUnlock pays the waiters that a change under mu has made room for, sets the alarm for
// the rest, and releases mu.
func (e *Elastic) serveAndUnlock() {
	if e.waiters.Len() > 0 {
		e.queued.Store(true)
		e.bookUndated()
		e.serve()
	}
	if e.queued.Load() {
		e.queued.Store(e.waiters.Len() > 0)
		e.setAlarm()
	}
	if batch := e.batchSize(); batch != e.batch.Load() {
		e.batch.Store(batch)
	}
	e.mu.Unlock()
}

// wake books the undated deposits, and serves the waiters whose tokens have come.
func (e *Elastic) wake() {
	e.lockAndCatchUp()
	e.serveAndUnlock()
}

// bookUndated dates the gathered deposits at the last clock read.
func (e *Elastic) bookUndated() {
	if e.undated.Load() > 0 { // a needless write would take the cache line from other cores
		e.deposit(uint(e.undated.Swap(0)))
	}
}

// batchSize keeps the undated deposits below a thousandth of the recent ones. It is 0 unless the
// client is so busy that clock reads would matter.
func (e *Elastic) batchSize() uint64 {
	if e.savings.width == 0 {
		return maxBatch
	}
	return uint64(min(e.savings.inCurrentSlot()/1024, maxBatch))
}

// catchUp books the deposits made since the last clock read, then lets time pass.
func (e *Elastic) catchUp(now time.Duration) {
	e.bookUndated()
	now = max(now, e.now) // the clock is read before mu is taken
	saved := e.savings.total
	e.savings.advance(now)
	if e.savings.total != saved {
		e.fit(0)
	}
	if e.trickle.Interval > 0 {
		e.bucket.Refund(uint(e.trickle.Advance(uint64(now-e.now), uint64(e.bucket.load().room))))
	}
	e.now = now
}

func (e *Elastic) deposit(amount uint) {
	if amount > 0 {
		e.savings.add(amount)
		e.fit(amount)
	}
}

// fit sets the bucket's capacity to Tokens plus the savings, and adds tokens to the bucket.
func (e *Elastic) fit(add uint) level {
	return e.bucket.reshape(saturate.Add(e.tokens, e.savings.total), add)
}
