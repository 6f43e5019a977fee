// Package memcachestore shares a sliding window between processes, through Memcached.
//
// A decision reads the counts and, if it allows, writes them back by compare-and-swap.
// It therefore never admits more than the limit, unless Memcached evicts the key or
// restarts, or the processes' clocks disagree: Memcached has no clock to lend.
package memcachestore

import (
	"context"
	"errors"
	"hash/maphash"
	"io"
	"math"
	"syscall"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/stores/internal/batch"
	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

// A Store is a [window.Store] on Memcached. It is safe for concurrent use.
type Store struct {
	client *memcache.Client
	seed   maphash.Seed

	// A key always takes the same lane, so callers in one process share a write
	// instead of racing for it.
	lanes [32]batch.Queue[string, window.Request, window.Decision]
}

type group = batch.Group[string, window.Request, window.Decision]

// New returns a Store that uses client. It has up to 32 requests under way to each
// server, so set the client's MaxIdleConns to 32 if many keys are in use at once.
func New(client *memcache.Client) *Store {
	s := &Store{client: client, seed: maphash.MakeSeed()}
	for i := range s.lanes {
		// A flight's writes go one by one, and its callers wait for them all.
		s.lanes[i].MaxKeys, s.lanes[i].Send = 8, s.send
	}
	return s
}

// Take implements [window.Store].
func (s *Store) Take(ctx context.Context, req window.Request) (window.Decision, error) {
	key := windowkey.Of(req)
	return s.lanes[maphash.String(s.seed, key)%uint64(len(s.lanes))].Do(ctx, key, req)
}

func (s *Store) send(ctx context.Context, groups []*group) {
	items, err := s.read(groups)
	// gomemcache learns that an idle connection has died only by using it.
	for range max(s.client.MaxIdleConns, memcache.DefaultMaxIdleConns) {
		if !isDeadConnection(err) {
			break
		}
		items, err = s.read(groups)
	}
	for _, g := range groups {
		switch item := items[g.Key]; {
		case ctx.Err() != nil:
			g.Err = ctx.Err()
		case err == nil || item != nil:
			g.Err = s.decide(g, item)
		case len(groups) > 1: // it may be a new key, on a server that did answer
			s.send(ctx, []*group{g})
		default:
			g.Err = err
		}
	}
}

func isDeadConnection(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func (s *Store) read(groups []*group) (map[string]*memcache.Item, error) {
	if len(groups) == 1 { // GetMulti would start a goroutine
		item, err := s.client.Get(groups[0].Key)
		if errors.Is(err, memcache.ErrCacheMiss) {
			return nil, nil
		}
		return map[string]*memcache.Item{groups[0].Key: item}, err
	}
	keys := make([]string, len(groups))
	for i, g := range groups {
		keys[i] = g.Key
	}
	return s.client.GetMulti(keys)
}

// decide answers g's requests from item, which is nil for a new key, and saves it.
func (s *Store) decide(g *group, item *memcache.Item) error {
	var counts window.Counts
	save := s.client.CompareAndSwap
	switch {
	case item == nil:
		item, save = &memcache.Item{Key: g.Key}, s.client.Add
	case counts.UnmarshalText(item.Value) != nil:
		return windowkey.Foreign(g.Key)
	case item.CasID == 0:
		return errors.New("memcachestore: the server has compare-and-swap turned off, by its option -C")
	}

	now, changed := time.Now(), false
	g.Results = make([]window.Decision, len(g.Jobs))
	for i, req := range g.Jobs {
		g.Results[i] = counts.Take(req, now)
		changed = changed || g.Results[i].Allowed && req.Cost > 0
	}
	if !changed {
		return nil
	}

	item.Value, _ = counts.MarshalText()
	item.Expiration = expiration(now, g.Jobs[0].TTL())
	err := save(item)
	if errors.Is(err, memcache.ErrCASConflict) || errors.Is(err, memcache.ErrNotStored) || errors.Is(err, memcache.ErrCacheMiss) {
		return window.ErrContended
	}
	return err
}

// expiration returns what makes Memcached keep a key for at least ttl.
func expiration(now time.Time, ttl time.Duration) int32 {
	// One second for rounding up, and one because Memcached's clock ticks in seconds.
	seconds := int64(ttl/time.Second) + 2
	if seconds > 30*24*60*60 { // Memcached reads this as a date
		seconds += now.Unix()
	}
	return int32(min(seconds, math.MaxInt32))
}
