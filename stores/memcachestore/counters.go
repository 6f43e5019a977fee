package memcachestore

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"math"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/retryquota/retryquota/stores/internal/windowkey"
	"github.com/retryquota/retryquota/window"
)

// counters is one window's buckets on the servers, for a decision at one moment.
type counters struct {
	client *memcache.Client

	format1Key string
	prefix     string // of each bucket's key

	rule   window.Request
	n      int
	width  time.Duration
	now    time.Time
	bucket int64 // that of now
	latest int64 // the furthest that this process has been in
}

func newCounters(client *memcache.Client, format1Key string, rule window.Request, now, latest time.Time) *counters {
	// A read names every bucket, so the keys are kept short.
	sum := sha256.Sum256([]byte(format1Key))
	c := &counters{
		client: client, rule: rule, now: now,
		format1Key: format1Key, prefix: "retryquota:2:" + hex.EncodeToString(sum[:16]) + ":",
	}
	c.n, c.width = rule.Buckets()
	c.bucket, c.latest = c.bucketAt(now), c.bucketAt(latest)
	return c
}

func (c *counters) bucketAt(t time.Time) int64     { return t.UnixNano() / int64(c.width) }
func (c *counters) startOf(bucket int64) time.Time { return time.Unix(0, bucket*int64(c.width)) }
func (c *counters) key(bucket int64) string        { return c.prefix + strconv.FormatInt(bucket, 10) }

// A tally is what a read found.
type tally struct {
	own    uint64 // in the counter of now
	exists bool   // that counter does

	// byAge has all other counts. Those of later buckets are at age 0, and so are those
	// in format 1 for the bucket of now.
	byAge []uint64
}

func (t *tally) add(age int64, count uint64) {
	if age < int64(len(t.byAge)) {
		t.byAge[max(age, 0)] += min(count, windowkey.MaxCount)
	}
}

// read fetches the buckets of the window, format 1's key, and the later buckets that a clock
// which was ahead of this one can have written to: those within a window of now, and those
// that this process was using before its clock stepped further back than that.
func (c *counters) read() (tally, error) {
	n := int64(c.n)
	buckets, keys := make([]int64, 0, 2*n+1), make([]string, 0, 2*n+2)
	for bucket := c.bucket - n; bucket <= max(c.bucket+n, c.latest); bucket++ {
		if bucket > c.bucket+n {
			bucket = max(bucket, c.latest-n)
		}
		buckets, keys = append(buckets, bucket), append(keys, c.key(bucket))
	}
	items, err := c.get(append(keys, c.format1Key))
	if err != nil {
		return tally{}, err
	}
	t := tally{byAge: make([]uint64, c.n+1)}
	for i, key := range keys {
		item := items[key]
		if item == nil {
			continue
		}
		// Memcached pads a number with spaces when it gets shorter.
		count, err := strconv.ParseUint(string(bytes.TrimRight(item.Value, " ")), 10, 64)
		switch age := c.bucket - buckets[i]; {
		case err != nil:
			return tally{}, windowkey.Foreign(key)
		case age == 0:
			t.own, t.exists = count, true
		default:
			t.add(age, count)
		}
	}
	if item := items[c.format1Key]; item != nil {
		err = c.addFormat1(&t, item.Value)
	}
	return t, err
}

// addFormat1 adds the counts that an earlier release keeps in one value.
func (c *counters) addFormat1(t *tally, value []byte) error {
	if new(window.Counts).UnmarshalText(value) != nil {
		return windowkey.Foreign(c.format1Key)
	}
	// The tag, the newest bucket, its count, the sum of the earlier counts, and those.
	fields := strings.Fields(string(value))
	newest, _ := strconv.ParseInt(fields[1], 10, 64)
	for i, field := range append(fields[2:3], fields[4:]...) {
		count, _ := strconv.ParseUint(field, 10, 64)
		t.add(c.bucket-newest+int64(i), count)
	}
	return nil
}

// counts turns t into a window.Counts, which has the rule for deciding reqs.
func (c *counters) counts(t tally, reqs []window.Request) *window.Counts {
	counts, entry := new(window.Counts), c.rule
	enter := func(count uint64, at time.Time) window.Decision {
		entry.Cost = uint(min(count, uint64(entry.Limit)))
		return counts.Take(entry, at)
	}
	entry.Limit = math.MaxUint
	for age := c.n; age > 0; age-- {
		if count := t.byAge[age]; count > 0 {
			enter(count, c.startOf(c.bucket-int64(age)))
		}
	}
	// What the newest bucket has beyond the limit is about to be taken back by its writers.
	// Counting it would make RetryAfter too long.
	entry.Limit = 0
	for _, req := range reqs {
		entry.Limit = max(entry.Limit, req.Limit)
	}
	if d := enter(min(t.own, windowkey.MaxCount)+t.byAge[0], c.now); !d.Allowed {
		enter(uint64(d.Remaining), c.now)
	}
	return counts
}

// get fetches keys, again if a connection broke: gomemcache learns that an idle one has died
// only by using it.
func (c *counters) get(keys []string) (map[string]*memcache.Item, error) {
	for retries := max(c.client.MaxIdleConns, memcache.DefaultMaxIdleConns); ; retries-- {
		items, err := c.client.GetMulti(keys)
		if retries == 0 || !isBrokenConnection(err) {
			return items, err
		}
	}
}

func isBrokenConnection(err error) bool {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return true
	}
	var netErr *net.OpError
	if !errors.As(err, &netErr) {
		return false
	}
	return netErr.Op != "dial" && !netErr.Timeout()
}

// add adds amount to the counter of now, and returns its new value. It sends nothing twice,
// since a write whose reply was lost may have been applied.
func (c *counters) add(amount uint64, exists bool) (total uint64, err error) {
	key := c.key(c.bucket)
	for range 3 { // another process may create the counter, or the server evict it
		if exists {
			total, err = c.client.Increment(key, amount)
		} else {
			total = amount
			err = c.client.Add(&memcache.Item{Key: key, Value: strconv.AppendUint(nil, amount, 10), Expiration: expiration(c.now, c.rule.TTL())})
		}
		if !errors.Is(err, memcache.ErrCacheMiss) && !errors.Is(err, memcache.ErrNotStored) {
			return total, err
		}
		exists = !exists
	}
	return 0, window.ErrContended
}

// subtract takes back what was added in vain. If that fails, the decisions are still right.
func (c *counters) subtract(amount uint64) { _, _ = c.client.Decrement(c.key(c.bucket), amount) }

// expiration returns what makes Memcached keep a key for at least ttl.
func expiration(now time.Time, ttl time.Duration) int32 {
	// One second is for rounding up. Two more are for Memcached's clock, which ticks in whole
	// seconds, and skips one whenever its late ticks have added up.
	seconds := int64(ttl/time.Second) + 3
	if seconds > 30*24*60*60 { // Memcached reads this as a date
		seconds += now.Unix()
	}
	return int32(min(seconds, math.MaxInt32))
}
