package window

import (
	"bytes"
	"errors"
	"math/bits"
	"strconv"
	"time"

	"github.com/retryquota/retryquota/internal/saturate"
)

// maxBuckets is the number of buckets in a window that is not Weighted.
const maxBuckets = 20

// Counts is the state of one key, with the rule that decides on it. It is for those
// who implement a [Store]: load it, call Take, and save it if that allowed.
//
// The zero value is an unused key. It is not safe for concurrent use, and copies
// share memory.
type Counts struct {
	bucket  int64    // the newest that has been seen
	current uint64   // the count in it
	past    []uint64 // in those before it, newest first; nil until there is one
	pastSum uint64
}

// Take decides req at the time now, and counts it if it is allowed. A time that has
// gone back is read as the start of the newest bucket, which frees nothing.
func (c *Counts) Take(req Request, now time.Time) Decision {
	n, width := req.Buckets()
	return c.take(shape{n, int64(width), req.Weighted}, uint64(req.Limit), uint64(req.Cost), now.UnixNano())
}

// A shape is how a window is cut up.
type shape struct {
	n        int
	width    int64
	weighted bool
}

func (c *Counts) take(s shape, limit, cost uint64, now int64) Decision {
	into := now - c.bucket*s.width // how far into the newest bucket; negative before it
	if into >= s.width {
		c.slide(s, now/s.width)
		into = now % s.width
	}
	old := c.pastSum
	if s.weighted && old > 0 && into > 0 {
		hi, lo := bits.Mul64(old, uint64(s.width-into))
		old, _ = bits.Div64(hi, lo, uint64(s.width))
	}
	count := saturate.Add(c.current, old)
	if cost > limit || count > limit-cost {
		wait := c.roomAt(s, limit-min(cost, limit)) - into
		return Decision{Remaining: uint(limit - min(count, limit)), RetryAfter: time.Duration(wait)}
	}
	c.current += cost
	return Decision{Allowed: true, Remaining: uint(limit - count - cost)}
}

// slide makes bucket the newest.
func (c *Counts) slide(s shape, bucket int64) {
	steps := int(min(bucket-c.bucket, int64(s.n)+1))
	c.bucket = bucket
	if c.past == nil && (c.current == 0 || steps > s.n) {
		c.current = 0
		return
	}
	c.past = append(c.past, make([]uint64, max(s.n-len(c.past), 0))...)[:s.n]
	kept := min(steps, s.n)
	copy(c.past[kept:], c.past)
	clear(c.past[:kept])
	if steps <= s.n {
		c.past[steps-1] = c.current
	}
	c.current, c.pastSum = 0, sum(c.past)
}

func sum(counts []uint64) (total uint64) {
	for _, n := range counts {
		total = saturate.Add(total, n)
	}
	return total
}

// roomAt returns when the count will have sunk to most, from the start of the newest
// bucket. Counting from the newest, the first bucket that does not fit must go.
func (c *Counts) roomAt(s shape, most uint64) int64 {
	age, blocking := 0, c.current
	for blocking <= most && age < len(c.past) {
		most -= blocking
		blocking = c.past[age]
		age++
	}
	gone := int64(s.n+1-age) * s.width
	if !s.weighted || blocking <= most {
		return gone
	}
	// It need only fade to most: blocking × overlap / width, rounded down.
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
	past := c.past
	for len(past) > 0 && past[len(past)-1] == 0 {
		past = past[:len(past)-1]
	}
	text := append(make([]byte, 0, 48+4*len(past)), countsTag...)
	for _, numbers := range [][]uint64{{uint64(c.bucket), c.current, c.pastSum}, past} {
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
	if len(numbers) < 3 || int64(numbers[0]) < 0 || numbers[2] != sum(numbers[3:]) {
		return errNotCounts
	}
	*c = Counts{bucket: int64(numbers[0]), current: numbers[1], pastSum: numbers[2], past: append([]uint64(nil), numbers[3:]...)}
	return nil
}
