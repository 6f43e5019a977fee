package window

import (
	"bytes"
	"errors"
	"math/bits"
	"slices"
	"strconv"
	"time"

	"github.com/retryquota/retryquota/internal/saturate"
)

// maxBuckets is the number of buckets in a window that is not Weighted.
const maxBuckets = 20

// Counts is the state of one key, with the rule that decides on it. It is for those
// who implement a [Store]: load it, call Take, and if that allowed, save it for [Request.TTL].
// Return [ErrContended] if the update lost a race.
//
// The zero value is an unused key. It is not safe for concurrent use, and copies
// share memory.
type Counts struct {
	// Most decisions need only these two. Counts is kept small to reduce cache misses.
	bucket int64  // the newest that has been seen
	total  uint64 // in that one and the earlier ones, modulo 2^64

	earlier *[]uint64 // the counts before the newest, newest first; nil until there is one
}

func (c *Counts) past() []uint64 {
	if c.earlier == nil {
		return nil
	}
	return *c.earlier
}

// current returns the count in the newest bucket.
func (c *Counts) current() uint64 { return c.total - sum(c.past()) }

// Take decides req at the time now, and counts it if it is allowed. A time that has
// gone back is read as the start of the newest bucket, which frees nothing.
func (c *Counts) Take(req Request, now time.Time) Decision {
	return c.take(shapeOf(req), uint64(req.Limit), uint64(req.Cost), now.UnixNano())
}

// A shape is how a window is cut up.
type shape struct {
	n        int
	width    int64
	weighted bool
}

func shapeOf(req Request) shape {
	n, width := req.Buckets()
	return shape{n, int64(width), req.Weighted}
}

func (c *Counts) take(s shape, limit, cost uint64, now int64) Decision {
	into := now - c.bucket*s.width // how far into the newest bucket; negative before it
	if into >= s.width {
		c.slide(s, now/s.width)
		into = now % s.width
	}
	count := c.total
	if s.weighted {
		faded := share(sum(c.past()), uint64(s.width-max(into, 0)), uint64(s.width))
		count = saturate.Add(c.current(), faded)
	}
	if cost > limit || count > limit-cost {
		wait := c.roomAt(s, limit-min(cost, limit)) - into
		return Decision{Remaining: uint(limit - min(count, limit)), RetryAfter: time.Duration(wait)}
	}
	c.total += cost
	return Decision{Allowed: true, Remaining: uint(limit - count - cost)}
}

// slide makes bucket the newest.
func (c *Counts) slide(s shape, bucket int64) {
	steps, current, past := bucket-c.bucket, c.current(), c.past()
	c.bucket = bucket
	empty := c.total == 0 && current == 0 // the total alone may have wrapped around
	if empty || steps > int64(s.n) {
		clear(past)
		c.total = 0
		return
	}
	if len(past) != s.n {
		grown := make([]uint64, s.n)
		copy(grown, past)
		c.earlier, past = &grown, grown
	}
	copy(past[steps:], past)
	clear(past[:steps])
	past[steps-1] = current
	c.total = sum(past)
}

func sum(counts []uint64) (total uint64) {
	for _, n := range counts {
		total = saturate.Add(total, n)
	}
	return total
}

// share returns n × part / whole, rounded down. part is at most whole.
func share(n, part, whole uint64) uint64 {
	hi, lo := bits.Mul64(n, part)
	quotient, _ := bits.Div64(hi, lo, whole)
	return quotient
}

// roomAt returns when the count will have sunk to most, measured from the start of the newest
// bucket. It adds up the buckets from the newest on. The first that takes the sum above most is
// the one that has to leave the window.
func (c *Counts) roomAt(s shape, most uint64) int64 {
	age, blocking, past := 0, c.current(), c.past()
	for blocking <= most && age < len(past) {
		most -= blocking
		blocking = past[age]
		age++
	}
	gone := int64(s.n+1-age) * s.width
	if !s.weighted || blocking <= most {
		return gone
	}
	// A weighted bucket need not leave. It counts as blocking × overlap / width, rounded down, so
	// find the largest overlap for which that is within most.
	hi, lo := bits.Mul64(most+1, uint64(s.width))
	lo, borrow := bits.Sub64(lo, 1, 0)
	overlap, _ := bits.Div64(hi-borrow, lo, blocking)
	return gone - int64(overlap)
}

// countsTag starts stored counts, and names their format.
const countsTag = "rqw1"

var errNotCounts = errors.New("window: the value is not in the format " + countsTag)

// MarshalText returns the stored form: "rqw1", the newest bucket's number, its count,
// the sum of the earlier counts, and those counts from newest to oldest, with one
// space between each. Zeros at the end are left out. It never fails.
func (c *Counts) MarshalText() ([]byte, error) {
	past := c.past()
	for len(past) > 0 && past[len(past)-1] == 0 {
		past = past[:len(past)-1]
	}
	text := append(make([]byte, 0, 48+4*len(past)), countsTag...)
	for _, numbers := range [][]uint64{{uint64(c.bucket), c.current(), sum(past)}, past} {
		for _, n := range numbers {
			text = strconv.AppendUint(append(text, ' '), n, 10)
		}
	}
	return text, nil
}

// UnmarshalText reads what MarshalText wrote. Anything else is an error.
func (c *Counts) UnmarshalText(text []byte) error {
	text, ok := bytes.CutPrefix(text, []byte(countsTag+" "))
	if !ok {
		return errNotCounts
	}
	numbers := make([]uint64, 0, 3+maxBuckets)
	for field := range bytes.SplitSeq(text, []byte(" ")) {
		n, err := strconv.ParseUint(string(field), 10, 64)
		if err != nil || len(numbers) == cap(numbers) {
			return errNotCounts
		}
		numbers = append(numbers, n)
	}
	if len(numbers) < 3 {
		return errNotCounts
	}
	bucket, current, pastSum, past := int64(numbers[0]), numbers[1], numbers[2], numbers[3:]
	if bucket < 0 || pastSum != sum(past) {
		return errNotCounts
	}
	*c = Counts{bucket: bucket, total: current + pastSum}
	if len(past) > 0 {
		earlier := slices.Clone(past)
		c.earlier = &earlier
	}
	return nil
}
