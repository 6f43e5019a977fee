package window

import (
	"math"
	"time"
)

// A report is the room that the store's last decision leaves a key, as time goes on.
//
// Until fitsAt the room is remaining. It is then fits, which is enough for the cost that was
// refused, and grows evenly to the limit at expires. After an allowed call, fitsAt is the time
// of the decision. Times are since the fallback's start, so the zero value has expired.
type report struct {
	number          uint64 // reports are numbered in the order in which they were stored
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

// room returns the room at now. A report that has expired sets no limit.
func (r report) room(limit uint, now time.Duration) uint {
	switch {
	case now >= r.expires:
		return math.MaxUint
	case now < r.fitsAt:
		return r.remaining
	}
	regained := share(uint64(limit-r.fits), uint64(now-r.fitsAt), uint64(r.expires-r.fitsAt))
	return r.fits + uint(regained)
}

// roomAt returns when the room will be at least wanted, which is more than r.remaining.
func (r report) roomAt(limit uint, wanted uint64) time.Duration {
	switch {
	case wanted <= uint64(r.fits):
		return r.fitsAt
	case wanted >= uint64(limit):
		return r.expires
	}
	growing := share(uint64(r.expires-r.fitsAt), wanted-uint64(r.fits), uint64(limit-r.fits))
	return min(r.expires, r.fitsAt+time.Duration(growing)+1) // the 1 rounds up
}
