// Package memcachestore shares a sliding window between processes, through Memcached.
// It is tested on Memcached 1.6.
//
// Each bucket of a window is a counter. A decision reads them, adds what fits to the newest,
// and takes back what the sum then shows to be too much. It therefore never admits more
// than the limit, unless Memcached evicts a counter or restarts, or the processes' clocks
// disagree. Each process goes by its own clock, since Memcached does not share one. Clocks
// that differ can add what is admitted within that difference.
//
// A refusal takes one round trip. An admission takes two, or three in a bucket under 2 s and
// near the edge of a longer one. Losing the last room to another process takes one more.
package memcachestore

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/stores/internal/batch"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

// A Store is a [window.Store] on Memcached. It is safe for concurrent use.
//
// Limits are capped at 2^53-1. A key's counters are spread over all the client's
// servers, so the failure of any of them is a failure of the Store.
//
// A clock that steps back frees no room. Only a Store that is made after a step of more than
// a window misses the counts from before it.
type Store struct {
	client *memcache.Client
	queue  batch.Queue[string, window.Request, window.Decision]
	latest atomic.Int64 // about the furthest that the clock has been, in Unix nanoseconds
}

// minConnections lets 50 processes share a server with Memcached's default of 1,024.
const minConnections = 20

// New returns a Store that uses client, which must not be nil. It decides up to 20 keys at
// once, each on a connection of its own, or as many as the client's MaxIdleConns if that is
// more. Set MaxIdleConns to at least 20, or the client keeps reconnecting.
func New(client *memcache.Client) *Store {
	if client == nil {
		panic("memcachestore: the client is nil")
	}
	s := &Store{client: client}
	// gomemcache cannot pipeline, so keys would gain nothing from sharing a batch.
	s.queue.MaxKeys, s.queue.MaxInFlight, s.queue.Send = 1, max(client.MaxIdleConns, minConnections), s.send
	return s
}

// Take implements [window.Store].
func (s *Store) Take(ctx context.Context, req window.Request) (window.Decision, error) {
	req.Limit = uint(min(uint64(req.Limit), windowkey.MaxCount))
	if req.Cost > req.Limit {
		return window.Decision{}, budget.ErrTooCostly
	}
	return s.queue.Do(ctx, windowkey.Of(req), req)
}

func (s *Store) send(ctx context.Context, groups []*batch.Group[string, window.Request, window.Decision]) {
	g, now := groups[0], time.Now().Round(0)
	latest := s.latest.Load()
	s.latest.CompareAndSwap(latest, max(latest, now.UnixNano()))
	g.Results, g.Err = decide(ctx, newCounters(s.client, g.Key, g.Jobs[0], now, time.Unix(0, latest)), g.Jobs)

	// If the server's host has gone, each idle connection would take a probe of its own to time out.
	var netErr net.Error
	if errors.As(g.Err, &netErr) && netErr.Timeout() {
		_ = s.client.Close() // this closes only the idle connections, and the client stays usable
	}
}

// decide answers reqs, which are for one key, in order.
func decide(ctx context.Context, c *counters, reqs []window.Request) ([]window.Decision, error) {
	tally, err := c.read()
	if err != nil {
		return nil, err
	}
	decisions := slices.Repeat([]window.Decision{{Allowed: true}}, len(reqs))
	wanted := admit(c.counts(tally, reqs), c.now, reqs, decisions)
	if wanted == 0 || ctx.Err() != nil {
		return decisions, ctx.Err()
	}

	// The counter's answer puts this write in order with all others to the same bucket.
	total, err := c.add(wanted, tally.exists)
	if err != nil {
		return nil, err
	}
	switch written := time.Now(); c.overlap(written) {
	case tooLate:
		c.subtract(wanted)
		return nil, window.ErrContended
	case possible:
		tally, err = c.read()
		if err != nil {
			return nil, err
		}
	}
	tally.own = total - min(wanted, total)
	granted := admit(c.counts(tally, reqs), c.now, reqs, decisions)
	if granted < wanted {
		c.subtract(wanted - granted)
	}
	return decisions, nil
}

// admit decides each request that is allowed so far again, on counts. It returns the total cost
// of the requests that are still allowed.
func admit(counts *window.Counts, now time.Time, reqs []window.Request, decisions []window.Decision) (cost uint64) {
	for i, req := range reqs {
		if decisions[i].Allowed {
			decisions[i] = counts.Take(req, now)
		}
		if decisions[i].Allowed {
			cost += uint64(req.Cost)
		}
	}
	return cost
}

// An overlap says whether a write may have crossed with one to a neighbouring bucket, which
// the counter's answer would not show. If both writers read again afterwards, at least one
// sees the other. That costs a round trip, so in wide buckets only writers near an edge do it.
type overlap int

const (
	impossible overlap = iota
	possible
	tooLate // writers to the next bucket no longer read again, so they would miss it
)

const (
	edge       = 250 * time.Millisecond
	wideBucket = 8 * edge
)

// overlap judges a write that was answered at the given time.
func (c *counters) overlap(written time.Time) overlap {
	start := c.startOf(c.bucket)
	end := start.Add(c.width)
	switch {
	case c.width < wideBucket:
		return possible
	case written.Sub(end) >= edge:
		return tooLate
	case c.now.Sub(start) < edge || !written.Before(end):
		return possible
	}
	return impossible
}
