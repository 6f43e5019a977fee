package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/stores/internal/batch"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
)

//go:embed quota.lua
var quotaSource string

var quotaScript = redis.NewScript(quotaSource)

const (
	// maxAmount keeps the script's sums exact.
	maxAmount uint64 = 1 << 40

	// receiptLife is how long the server knows a call that comes again.
	receiptLife = 2 * time.Minute

	minQuotaLife = time.Minute
	maxQuotaLife = 30 * 24 * time.Hour
)

// A ledger is one process's dealings with the quota on the server.
//
// Calls and credits are numbered, and the server keeps a receipt of the latest. One
// that is sent twice, by go-redis or after a timeout, is therefore applied once.
type ledger struct {
	client   redis.UniversalClient
	keys     []string // the quota and the receipt
	settings []any    // the script's first arguments

	deposits, refunds atomic.Uint64 // not sent yet
	balance, capacity atomic.Uint64 // as last seen

	// Calls overlap only when the earlier one has been given up.
	queue batch.Queue[struct{}, *claim, struct{}]
	calls atomic.Uint64

	mu     sync.Mutex
	credit credit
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
	cost      uint
	settled   atomic.Bool
	granted   bool
	available uint
	probe     bool // reach the server even if there is nothing to send
}

type claimGroup = batch.Group[struct{}, *claim, struct{}]

func newLedger(client redis.UniversalClient, name string, o ratelimit.ElasticOptions) *ledger {
	// The braces put both keys in one Cluster slot.
	key := "retryquota:1:{quota:" + url.QueryEscape(name) + "}"
	tokens, window, trickle := min(uint64(o.Tokens), maxAmount), max(o.Window, 0), max(o.Trickle, 0)

	// A key that expires comes back full, so it lives until time would have filled it.
	life := maxQuotaLife
	if trickle > 0 {
		refill := saturate.Duration(saturate.Mul(tokens, uint64(trickle)))
		life = min(max(refill, window, minQuotaLife), maxQuotaLife)
		trickle = max(trickle, time.Microsecond)
	}
	l := &ledger{
		client:   client,
		keys:     []string{key, key + ":" + rand.Text()},
		settings: []any{tokens, (window / 10).Microseconds(), trickle.Microseconds(), life.Milliseconds(), receiptLife.Milliseconds()},
	}
	l.balance.Store(tokens)
	l.capacity.Store(tokens)
	l.queue.MaxKeys, l.queue.Send = 1, l.send
	return l
}

// submit has c answered, and sends all the credit that there is along with it.
func (l *ledger) submit(ctx context.Context, c *claim) (struct{}, error) {
	return l.queue.Do(ctx, struct{}{}, c)
}

func (l *ledger) send(ctx context.Context, groups []*claimGroup) {
	g := groups[0]
	g.Results = make([]struct{}, len(g.Jobs))

	cr, again := l.nextCredit()
	for ; again; cr, again = l.nextCredit() {
		if g.Err = l.exchange(ctx, cr, nil); g.Err != nil {
			return
		}
	}
	var claims []*claim
	for _, c := range g.Jobs {
		if (c.cost > 0 || c.probe) && !c.settled.Load() {
			claims = append(claims, c)
		}
	}
	if len(claims) > 0 || !cr.empty() {
		g.Err = l.exchange(ctx, cr, claims)
	}
}

// nextCredit returns the credit that is still unanswered, or else a new one with all
// that has gathered.
func (l *ledger) nextCredit() (_ credit, again bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Without its receipt, a credit that did arrive would be applied again, so an old one
	// is given up. The wall clock is the one that runs while a process is frozen.
	if again = !l.credit.empty() && time.Since(l.credit.firstSent.Round(0)) < receiptLife/2; !again {
		l.credit = credit{l.credit.number + 1, l.deposits.Swap(0), l.refunds.Swap(0), time.Now()}
	}
	return l.credit, again
}

func (l *ledger) answered(cr credit) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.credit.number == cr.number {
		l.credit = credit{number: cr.number}
	}
}

// exchange is one round trip.
func (l *ledger) exchange(ctx context.Context, cr credit, claims []*claim) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	args := append(make([]any, 0, len(l.settings)+4+len(claims)), l.settings...)
	args = append(args, l.calls.Add(1), cr.number, min(cr.deposits, maxExact), min(cr.refunds, maxExact))
	for _, c := range claims {
		args = append(args, min(uint64(c.cost), maxExact))
	}
	reply, err := quotaScript.Run(ctx, l.client, l.keys, args...).Int64Slice()
	switch {
	case err != nil:
		return err
	case len(reply) != 2:
		return fmt.Errorf("redisstore: the script gave %d numbers, not 2", len(reply))
	case reply[0] < 0:
		return windowkey.Foreign(l.keys[reply[1]-1])
	}
	l.answered(cr)

	balance := uint64(reply[0])
	for _, c := range claims {
		granted := uint64(c.cost) <= balance
		if granted {
			balance -= uint64(c.cost)
		}
		c.granted, c.available = granted, saturate.Uint(balance)
		if c.settled.Swap(true) && granted {
			l.refunds.Add(uint64(c.cost))
		}
	}
	l.balance.Store(balance)
	l.capacity.Store(uint64(reply[1]))
	return nil
}
