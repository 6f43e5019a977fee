package redisstore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/stores/internal/batch"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
)

const (
	// maxAmount keeps the script's sums exact.
	maxAmount uint64 = 1 << 40

	// receiptLife is how long the server remembers a process's latest call, so that it can tell a repeat.
	receiptLife = 2 * time.Minute

	minQuotaLife = time.Minute
	maxQuotaLife = 30 * 24 * time.Hour
)

// A ledger is one process's dealings with the quota on the server.
//
// Calls and credits are numbered, and the server keeps a receipt of the latest. One that
// is sent twice, by go-redis or after a timeout, is therefore applied once. And when an
// answer is lost, the next call gets back the tokens that nobody was given.
type ledger struct {
	client   redis.UniversalClient
	failover failoverFinder
	keys     []string // the quota and the receipt
	settings []any    // the script's first arguments
	settle   func(claims []*claim, balance uint64) (left uint64)

	deposits, refunds atomic.Uint64 // not sent yet
	balance, capacity atomic.Uint64 // as last seen

	// Calls overlap only when the earlier one has been given up.
	queue batch.Queue[struct{}, []*claim, struct{}]

	mu       sync.Mutex
	credit   credit
	calls    uint64 // the number of the latest
	answered uint64 // the number of the latest whose answer was used
}

// A credit is deposits and refunds on their way. It is sent unchanged until the server
// has answered.
type credit struct {
	number            uint64
	deposits, refunds uint64
	firstSent         time.Time
}

func (c credit) empty() bool { return c.deposits == 0 && c.refunds == 0 }

// A claim asks for tokens. Its caller may give up at any moment, so the first to set
// settled decides whether the answer counts.
type claim struct {
	cost    uint
	settled atomic.Bool
	answer  grant
}

func newLedger(client redis.UniversalClient, name string, o ratelimit.ElasticOptions, settle func([]*claim, uint64) uint64) *ledger {
	// The braces put both keys in one Cluster slot.
	key := "retryquota:1:{quota:" + url.QueryEscape(name) + "}"
	tokens, window, trickle := min(uint64(o.Tokens), maxAmount), max(o.Window, 0), max(o.Trickle, 0)

	// A key that expires comes back full, so it lives until time would have filled it.
	life := maxQuotaLife
	if trickle > 0 {
		refill := time.Duration(min(float64(tokens)*float64(trickle), float64(maxQuotaLife)))
		life = min(max(refill, window, minQuotaLife), maxQuotaLife)
		trickle = max(trickle, time.Microsecond)
	}
	l := &ledger{
		client:   client,
		failover: failoverFinder{client: client},
		keys:     []string{key, key + ":" + rand.Text()},
		settings: []any{tokens, (window / 10).Microseconds(), trickle.Microseconds(), life.Milliseconds(), receiptLife.Milliseconds()},
		settle:   settle,
	}
	l.balance.Store(tokens)
	l.capacity.Store(tokens)
	l.queue.MaxKeys, l.queue.MaxInFlight, l.queue.Send = 1, 1, l.send
	return l
}

// submit has claims answered in order, and sends all the credit that there is before them.
func (l *ledger) submit(ctx context.Context, claims ...*claim) error {
	_, err := l.queue.Do(ctx, struct{}{}, claims)
	if err != nil {
		l.failover.callFailed(ctx, l.keys[0], err)
	}
	return err
}

// send is the queue's Send. It has one group, with the claims of all who are waiting.
func (l *ledger) send(ctx context.Context, groups []*batch.Group[struct{}, []*claim, struct{}]) {
	g := groups[0]
	g.Results = make([]struct{}, len(g.Jobs))

	// A credit whose answer was lost is sent again by itself, before any newer one.
	cr, again := l.nextCredit()
	for ; again; cr, again = l.nextCredit() {
		g.Err = l.exchange(ctx, cr, nil)
		if g.Err != nil {
			return
		}
	}
	var claims []*claim
	for _, job := range g.Jobs {
		for _, c := range job {
			if !c.settled.Load() {
				claims = append(claims, c)
			}
		}
	}
	g.Err = l.exchange(ctx, cr, claims)
}

// nextCredit returns the credit that is still unanswered, or else a new one with all
// that has gathered.
func (l *ledger) nextCredit() (_ credit, again bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Without its receipt, a credit that did arrive would be applied again, so an old one
	// is given up. The wall clock is the one that runs while a process is frozen.
	again = !l.credit.empty() && time.Since(l.credit.firstSent.Round(0)) < receiptLife/2
	if !again {
		l.credit = credit{l.credit.number + 1, l.deposits.Swap(0), l.refunds.Swap(0), time.Now()}
	}
	return l.credit, again
}

// upToDate reports whether the server has all the credit, and has answered the latest call.
func (l *ledger) upToDate() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	allSent := l.deposits.Load() == 0 && l.refunds.Load() == 0
	allAnswered := l.credit.empty() && l.answered == l.calls
	return allSent && allAnswered
}

// nextCall returns a new call's number, and that of the latest that was answered.
func (l *ledger) nextCall() (call, answered uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls++
	return l.calls, l.answered
}

// accept reports whether the answer to a call counts. It does not once a later call has
// told the server that the answer was lost.
func (l *ledger) accept(call uint64, cr credit) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.credit.number == cr.number {
		l.credit = credit{number: cr.number}
	}
	if call == l.calls {
		l.answered = call
	}
	return call == l.calls
}

// exchange is one round trip.
func (l *ledger) exchange(ctx context.Context, cr credit, claims []*claim) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	call, answered := l.nextCall()
	args := append(make([]any, 0, len(l.settings)+5+len(claims)), l.settings...)
	args = append(args, call, answered, cr.number, min(cr.deposits, windowkey.MaxCount), min(cr.refunds, windowkey.MaxCount))
	for _, c := range claims {
		args = append(args, min(uint64(c.cost), windowkey.MaxCount))
	}
	reply, err := quotaScript.Run(ctx, l.client, l.keys, args...).Int64Slice()
	switch {
	case err != nil:
		return err
	case len(reply) != 2:
		return fmt.Errorf("redisstore: the script gave %d numbers, not 2", len(reply))
	case reply[0] < 0:
		return windowkey.Foreign(l.keys[reply[1]-1])
	case !l.accept(call, cr):
		return errors.New("redisstore: the answer came after a later call")
	}
	l.capacity.Store(uint64(reply[1]))
	l.balance.Store(l.settle(claims, uint64(reply[0])))
	return nil
}

// narrow converts an amount, which may not fit on 32-bit targets.
func narrow(n uint64) uint { return uint(min(n, math.MaxUint)) }
