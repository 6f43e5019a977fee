package window

import (
	"hash/maphash"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/storeguard"
)

const (
	maxReports = 10_000
	sampleSize = 16 // so many reports are compared to make way for another
)

// A fallback decides while the store fails. It counts what it allows, and holds that count
// to its own limit and to the room that the store last reported.
type fallback struct {
	rule   Request // without Key and Cost
	limit  uint
	start  time.Time // reports are dated from here
	seed   maphash.Seed
	counts atomic.Pointer[table] // nil until the store first fails

	reported atomic.Uint64 // the number of the latest report

	mu      sync.Mutex
	reports map[uint64]report // by the key's hash
}

func newFallback(rule Request, limit uint) *fallback {
	return &fallback{rule: rule, limit: limit, start: time.Now(), seed: maphash.MakeSeed(), reports: map[uint64]report{}}
}

// A report is the room that the store's last decision leaves a key, as time goes on: first
// remaining, then fits, and from there evenly up to the limit. The zero value has expired.
type report struct {
	number          uint64
	remaining, fits uint
	fitsAt, expires time.Duration
}

// newReport returns the report for the store's decision about cost, which arrived at now.
func newReport(rule Request, cost uint, d Decision, now time.Duration) report {
	remaining := min(d.Remaining, rule.Limit)
	r := report{remaining: remaining, fits: remaining, fitsAt: now}
	if !d.Allowed {
		r.fits = max(remaining, cost)
		r.fitsAt += min(max(d.RetryAfter, 0), rule.TTL())
	}
	// Room comes back at the limit's own rate, so a caller who stays under that is not refused.
	// It comes faster if the store's counts would otherwise have left the window first.
	refilled := r.fitsAt + time.Duration(share(uint64(rule.Per), uint64(rule.Limit-r.fits), uint64(rule.Limit)))
	countsGone := now + rule.Per
	if rule.Weighted { // its counts fade during a second window
		countsGone = now + rule.TTL()
	}
	r.expires = max(r.fitsAt, min(refilled, countsGone))
	return r
}

func (r report) room(limit uint, now time.Duration) uint {
	switch {
	case now >= r.expires:
		return math.MaxUint
	case now < r.fitsAt:
		return r.remaining
	}
	return r.fits + uint(share(uint64(limit-r.fits), uint64(now-r.fitsAt), uint64(r.expires-r.fitsAt)))
}

// roomAt returns when the room will be at least wanted, which is more than r.remaining.
func (r report) roomAt(limit uint, wanted uint64) time.Duration {
	switch {
	case wanted <= uint64(r.fits):
		return r.fitsAt
	case wanted >= uint64(limit):
		return r.expires
	}
	return min(r.expires, r.fitsAt+1+time.Duration(share(uint64(r.expires-r.fitsAt), wanted-uint64(r.fits), uint64(limit-r.fits))))
}

// remember notes the store's decision about cost. known is what f.reported was when the store was asked.
func (f *fallback) remember(key string, cost uint, d Decision, known uint64) {
	if f.limit == math.MaxUint {
		return
	}
	if counts := f.counts.Load(); counts != nil {
		counts.store.tick() // or the keys of an outage would stay until the next one
	}
	now := time.Since(f.start)
	r := newReport(f.rule, cost, d, now)

	id := maphash.String(f.seed, key)
	f.mu.Lock()
	defer f.mu.Unlock()
	last, found := f.reports[id]
	// Calls that overlap come back in any order. The one with least room was decided last.
	overtaken := last.number > known && (last.remaining < r.remaining || last.remaining == r.remaining && d.Allowed)
	if !overtaken && (found || len(f.reports) < maxReports || f.dropRoomier(r.remaining, now)) {
		r.number = f.reported.Add(1)
		f.reports[id] = r
	}
}

// dropRoomier drops the report with most room in a random sample, unless that has less than
// room. It reports whether it did. f.mu is held.
func (f *fallback) dropRoomier(room uint, now time.Duration) (dropped bool) {
	var roomiest uint64
	seen := 0
	for id, r := range f.reports {
		if its := r.room(f.rule.Limit, now); its >= room {
			roomiest, room, dropped = id, its, true
		}
		if seen++; seen == sampleSize {
			break
		}
	}
	if dropped {
		delete(f.reports, roomiest)
	}
	return dropped
}

func (f *fallback) take(key string, cost uint) Decision {
	switch {
	case f.limit == math.MaxUint:
		return Decision{Allowed: true, Remaining: f.rule.Limit, Degraded: true}
	case cost > f.limit: // only the store's return can help
		return Decision{RetryAfter: storeguard.ProbeInterval, Degraded: true}
	case f.counts.Load() == nil:
		f.counts.CompareAndSwap(nil, NewMemoryStore().table(f.rule))
	}
	f.mu.Lock()
	r := f.reports[maphash.String(f.seed, key)]
	f.mu.Unlock()

	counts, now := f.counts.Load(), time.Since(f.start)
	limit := min(f.limit, r.room(f.rule.Limit, now))
	d := counts.take(key, limit, cost)
	if !d.Allowed && limit < f.limit {
		// The report may make room before the counts do. A cost of 0 only looks at those.
		count := math.MaxUint - counts.take(key, math.MaxUint, 0).Remaining
		wait := max(r.roomAt(f.rule.Limit, saturate.Add(uint64(count), uint64(cost)))-now, counts.take(key, f.limit-cost, 0).RetryAfter, 1)
		if cost > limit || wait < d.RetryAfter {
			d.RetryAfter = wait
		}
	}
	d.Degraded = true
	return d
}
