package window

import (
	"context"
	"hash/maphash"
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// A MemoryStore is a [Store] for one process. It has no goroutine: a key that has
// been idle for about two windows (four if Weighted) is dropped by a later call, for any key.
// It keeps a 127-bit hash in place of each key, so long keys take no more memory.
//
// It reads the Unix clock once, and the monotonic clock from there on, so setting the
// system's time frees no room. Make one with [NewMemoryStore].
type MemoryStore struct {
	start     time.Time
	startUnix int64
	seeds     [2]maphash.Seed

	nextSweep atomic.Int64 // the earliest of the tables'

	mu     sync.Mutex
	tables map[tableKey]*table
}

type tableKey struct {
	per      time.Duration
	weighted bool
}

const shardBits = 7

// A table holds the keys of one kind of window.
type table struct {
	store     *MemoryStore
	shape     shape
	ttl       int64
	nextSweep int64 // guarded by store.mu
	shards    [1 << shardBits]shard
}

// A shard keeps its keys in two generations. Each use moves a key to young, and each
// sweep drops old whole, which takes no time and gives its memory back too.
type shard struct {
	mu         sync.Mutex
	young, old generation
	lastUse    int64
	_          [48]byte // a shard fills two cache lines
}

// NewMemoryStore returns an empty store.
func NewMemoryStore() *MemoryStore {
	now := time.Now()
	return &MemoryStore{
		start:     now,
		startUnix: now.UnixNano(),
		seeds:     [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
		tables:    map[tableKey]*table{},
	}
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
		t = &table{store: s, shape: shapeOf(req), ttl: int64(req.TTL())}
		s.tables[key] = t
		s.nextSweep.Store(0)
	}
	return t
}

// tick returns the time in Unix nanoseconds, and drops idle keys if that is due.
func (s *MemoryStore) tick() int64 {
	now := s.startUnix + int64(time.Since(s.start))
	if now >= s.nextSweep.Load() {
		s.sweep(now)
	}
	return now
}

func (t *table) take(key string, limit, cost uint) Decision {
	s := t.store
	now := s.tick()
	id := keyID{maphash.String(s.seeds[0], key), maphash.String(s.seeds[1], key) | 1}
	sh := &t.shards[id[1]>>(64-shardBits)]
	sh.mu.Lock()
	counts := sh.young.find(id)
	if counts == nil {
		counts = sh.young.add(id, sh.old.find(id))
	}
	// The clock was read before the lock was taken, so another call may have seen a later time.
	sh.lastUse = max(sh.lastUse, now)
	d := counts.take(t.shape, uint64(limit), uint64(cost), sh.lastUse)
	sh.mu.Unlock()
	return d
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
		sh.old, sh.young = sh.young, generation{}
		if now-sh.lastUse >= t.ttl {
			sh.old = generation{}
		}
		sh.lastUse = max(sh.lastUse, now)
		latest = max(latest, sh.lastUse)
		sh.mu.Unlock()
	}
	t.nextSweep = latest + max(t.ttl, leastInterval)
}
