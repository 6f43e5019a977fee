package window

import (
	"context"
	"errors"
	"time"

	"github.com/retryquota/retryquota/storeguard"
)

// A Store keeps the counts of a [Limiter]. To build one on any cache with an atomic
// update, keep [Counts] in it, and check the result with package storetest.
type Store interface {
	// Take decides req, and counts it if it is allowed, in one atomic step. Counts
	// are shared by requests that have the same Key, Per and Weighted.
	//
	// It must be safe for concurrent use. It may overrun ctx: a Limiter does not
	// wait for it beyond StoreTimeout. An error is a failure of the store,
	// unless it matches [ErrContended] or [ErrForeignData].
	Take(ctx context.Context, req Request) (Decision, error)
}

// A ShardedStore is a [Store] whose keys are on several servers. A [Limiter] then tells
// their failures apart, and keys on the healthy ones stay exact.
type ShardedStore interface {
	Store

	// Shard names the server that holds req's key, and does not block. The name is logged.
	Shard(req Request) string
}

var (
	// ErrContended is for a Store whose update lost a race, and changed nothing.
	// The Limiter asks again, and refuses the call if that goes on for StoreTimeout.
	ErrContended = errors.New("window: another writer got there first")

	// ErrForeignData is for a Store that finds something else under one of its keys,
	// and leaves it alone. The Limiter warns, and falls back for that key only.
	ErrForeignData = storeguard.ErrForeignData
)

// A Request asks for room in a window. Limit and Per are above zero, and Cost is at
// most Limit.
type Request struct {
	Key         string
	Cost, Limit uint
	Per         time.Duration
	Weighted    bool
}

// Buckets returns how a window is cut up: into n buckets of the given width. Bucket
// i starts at i × width on the Unix clock, and counts until bucket i+n has ended.
func (r Request) Buckets() (n int, width time.Duration) {
	if r.Weighted {
		return 1, r.Per
	}
	return maxBuckets, (r.Per-1)/maxBuckets + 1
}

// TTL returns how long counts must be kept after the last admission.
func (r Request) TTL() time.Duration {
	n, width := r.Buckets()
	return time.Duration(n+1) * width
}

// A Decision is the answer to a request for room.
type Decision struct {
	Allowed bool

	// Remaining is the room that is left in the window.
	Remaining uint

	// RetryAfter is, for a refusal, the wait until there is room, unless others
	// take it first.
	RetryAfter time.Duration

	// Degraded says that the store was not reached, so FallbackLimit decided.
	Degraded bool
}
