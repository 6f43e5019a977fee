package window

import (
	"context"
	"hash/maphash"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// A MemoryStore is a [Store] for one process. It has no goroutine: a key that has
// been idle for about two windows is dropped by a later call, for any key.
//
// It reads the Unix clock once, and the monotonic clock from there on, so setting the
// system's time frees no room. Make one with [NewMemoryStore].
type MemoryStore struct {
	start     time.Time
	startUnix int64
	seed      maphash.Seed

	nextSweep atomic.Int64 // the earliest of the tables'

	mu     sync.Mutex
	tables map[tableKey]*table
}

type tableKey struct {
	per      time.Duration
	weighted bool
}

// A table holds the keys of one kind of window.
type table struct {
	store     *MemoryStore
	shape     shape
	ttl       int64
	nextSweep int64 // guarded by store.mu
	shards    [64]shard
}

// A shard keeps its keys in two generations. Each use moves a key to young, and each
// sweep drops old whole, which takes no time and gives the map's memory back too.
type shard struct {
	mu         sync.Mutex
	young, old map[string]*Counts
	lastUse    int64
	_          [32]byte // one shard to a cache line
}

// NewMemoryStore returns an empty store.
func NewMemoryStore() *MemoryStore {
	now := time.Now()
	return &MemoryStore{start: now, startUnix: now.UnixNano(), seed: maphash.MakeSeed(), tables: map[tableKey]*table{}}
}

// Take implements [Store]. It never fails.
func (s *MemoryStore) Take(_ context.Context, req Request) (Decision, error) {
	return s.table(req).take(req.Key, req.Limit, req.Cost), nil
}

func (s *MemoryStore) table(req Request) *table {
	s.mu.Lock()
	defer s.mu.Unlock()
	key := tableKey{req.Per, req.Weighted}
	t := s.tables[key]
	if t == nil {
		n, width := req.Buckets()
		t = &table{store: s, shape: shape{n, int64(width), req.Weighted}, ttl: int64(req.TTL())}
		s.tables[key] = t
		s.nextSweep.Store(0)
	}
	return t
}

func (t *table) take(key string, limit, cost uint) Decision {
	s := t.store
	now := s.startUnix + int64(time.Since(s.start))
	if now >= s.nextSweep.Load() {
		s.sweep(now)
	}
	sh := &t.shards[maphash.String(s.seed, key)%uint64(len(t.shards))]
	sh.mu.Lock()
	counts := sh.young[key]
	if counts == nil {
		counts = sh.adopt(key)
	}
	// The clock was read before the lock, perhaps long before.
	sh.lastUse = max(sh.lastUse, now)
	d := counts.take(t.shape, uint64(limit), uint64(cost), sh.lastUse)
	sh.mu.Unlock()
	return d
}

func (sh *shard) adopt(key string) *Counts {
	counts := sh.old[key]
	if counts == nil {
		counts = new(Counts)
	}
	if sh.young == nil {
		sh.young = map[string]*Counts{}
	}
	sh.young[strings.Clone(key)] = counts // key may be a part of something large
	return counts
}

// sweep ages the tables that are due. A key in old was last used before the previous
// sweep, which is at least a TTL ago.
func (s *MemoryStore) sweep(now int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := int64(math.MaxInt64)
	for _, t := range s.tables {
		if now >= t.nextSweep {
			t.sweep(now)
		}
		next = min(next, t.nextSweep)
	}
	s.nextSweep.Store(next)
}

func (t *table) sweep(now int64) {
	// Sweeping the table of a very short window that often would cost more than its calls.
	const leastInterval = int64(10 * time.Millisecond)
	latest := now
	for i := range t.shards {
		sh := &t.shards[i]
		sh.mu.Lock()
		if sh.old, sh.young = sh.young, nil; now-sh.lastUse >= t.ttl {
			sh.old = nil
		}
		sh.lastUse = max(sh.lastUse, now)
		latest = max(latest, sh.lastUse)
		sh.mu.Unlock()
	}
	t.nextSweep = latest + max(t.ttl, leastInterval)
}
