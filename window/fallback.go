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

// remember notes the store's decision about cost. reportedBefore is what f.reported was when the
// store was asked.
func (f *fallback) remember(key string, cost uint, d Decision, reportedBefore uint64) {
	if f.limit == math.MaxUint {
		return
	}
	if counts := f.counts.Load(); counts != nil {
		counts.store.tick() // drops idle keys, which would otherwise stay until the next outage
	}
	now := time.Since(f.start)
	r := newReport(f.rule, cost, d, now)

	id := maphash.String(f.seed, key)
	f.mu.Lock()
	defer f.mu.Unlock()
	last, found := f.reports[id]
	if overlapped := last.number > reportedBefore; overlapped && decidedLater(last, r.remaining, d.Allowed) {
		return
	}
	needsPlace := !found && len(f.reports) >= maxReports
	if needsPlace && !f.dropRoomier(r.remaining, now) {
		return
	}
	r.number = f.reported.Add(1)
	f.reports[id] = r
}

// decidedLater reports whether r comes from a later decision than one that left remaining. It is for
// calls that overlap, whose answers come back in any order: room shrinks, and refusals come last.
func decidedLater(r report, remaining uint, allowed bool) bool {
	if r.remaining != remaining {
		return r.remaining < remaining
	}
	return allowed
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

// take decides in the store's place.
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
		// The report refused the call, and its room may grow before any count leaves the window.
		// The wait is then until both the report and f.limit have room. A cost of 0 takes nothing.
		count := math.MaxUint - counts.take(key, math.MaxUint, 0).Remaining
		untilReported := r.roomAt(f.rule.Limit, saturate.Add(uint64(count), uint64(cost))) - now
		untilOwnLimit := counts.take(key, f.limit-cost, 0).RetryAfter
		wait := max(untilReported, untilOwnLimit, 1)
		if cost > limit || wait < d.RetryAfter {
			d.RetryAfter = wait
		}
	}
	d.Degraded = true
	return d
}
