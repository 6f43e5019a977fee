// Package storetest checks an implementation of [window.Store].
package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/window"
)

// Run checks store, in subtests of t. It uses keys of its own, and takes about three
// seconds of real time, since a store may be on a server's clock.
func Run(t *testing.T, store window.Store) {
	for _, rule := range []struct {
		name     string
		weighted bool
	}{{"Default", false}, {"Weighted", true}} {
		for _, check := range []struct {
			name string
			run  func(tester)
		}{
			{"CountsUpToTheLimit", countsUpToTheLimit},
			{"RefusalAddsNothing", refusalAddsNothing},
			{"Atomic", atomicUnderContention},
			{"KeysAreText", keysAreText},
			{"WindowsAreApart", windowsAreApart},
			{"CountsLastAWindow", countsLastAWindow},
			{"RetryAfterSuffices", retryAfterSuffices},
		} {
			t.Run(rule.name+"/"+check.name, func(t *testing.T) {
				// The window is so long that it is most unlikely to slide during a
				// check, and long enough to trip a cache that reads expiries as dates.
				req := window.Request{Key: rand.Text(), Limit: 10, Per: 365 * 24 * time.Hour, Weighted: rule.weighted}
				check.run(tester{t, store, req})
			})
		}
	}
}

type tester struct {
	*testing.T
	store window.Store
	req   window.Request
}

func (t tester) take(cost uint) window.Decision {
	t.Helper()
	t.req.Cost = cost
	for {
		d, err := t.store.Take(context.Background(), t.req)
		if errors.Is(err, window.ErrContended) {
			continue
		}
		if err != nil {
			t.Errorf("Take(cost %d): %v", cost, err)
		}
		return d
	}
}

func (t tester) want(cost uint, allowed bool, remaining uint) {
	t.Helper()
	d := t.take(cost)
	if want := (window.Decision{Allowed: allowed, Remaining: remaining, RetryAfter: d.RetryAfter}); d != want {
		t.Errorf("Take(key %.60q, cost %d) = %+v, want %+v", t.req.Key, cost, d, want)
	}
	if waits := d.RetryAfter > 0; waits == allowed || d.RetryAfter > t.req.TTL() {
		t.Errorf("Take(key %.60q, cost %d) = %+v, want a RetryAfter up to %v, and only if refused", t.req.Key, cost, d, t.req.TTL())
	}
}

func countsUpToTheLimit(t tester) {
	t.want(0, true, 10)
	t.want(1, true, 9)
	t.want(9, true, 0)
	t.want(1, false, 0)
	t.req.Limit = 1 << 31 // a new limit keeps the counts
	t.want(1<<31-11, true, 1)
	t.want(2, false, 1)
}

func refusalAddsNothing(t tester) {
	t.want(7, true, 3)
	for range 5 {
		t.want(4, false, 3)
	}
	t.want(3, true, 0)
}

func atomicUnderContention(t tester) {
	t.req.Limit = 200
	var (
		wg      sync.WaitGroup
		allowed atomic.Int64
	)
	for range 64 {
		wg.Go(func() {
			for range 8 {
				if t.take(1).Allowed {
					allowed.Add(1)
				}
			}
		})
	}
	wg.Wait()
	if n := allowed.Load(); n != 200 {
		t.Errorf("512 concurrent calls at a limit of 200: %d allowed", n)
	}
}

func keysAreText(t tester) {
	prefix, long := t.req.Key, strings.Repeat("k", 10_000)
	suffixes := []string{"", " ", "a b", "a_b", "a%20b", "A B", "{a}", "{a}b", "{}", "}{", "a\r\nget b", "a\n", "\x00", "\xff", "é", ":1", long + "1", long + "2"}
	for _, allowed := range []bool{true, false} {
		var wg sync.WaitGroup // together, for stores that batch
		for _, suffix := range suffixes {
			t := t
			t.req.Key = prefix + suffix
			wg.Go(func() { t.want(10, allowed, 0) })
		}
		wg.Wait()
	}
}

func windowsAreApart(t tester) {
	t.want(10, true, 0)
	longer, otherRule := t, t
	longer.req.Per *= 2
	otherRule.req.Weighted = !t.req.Weighted
	longer.want(10, true, 0)
	otherRule.want(10, true, 0)
	t.want(1, false, 0)
}

// A stalled machine only lengthens the time that this measures, so it cannot fail the check.
func countsLastAWindow(t tester) {
	t.req.Per = 200 * time.Millisecond
	start := time.Now()
	t.want(10, true, 0)
	for !t.take(10).Allowed && !t.Failed() {
		if time.Since(start) > time.Minute {
			t.Fatalf("a window of %v is still full after a minute", t.req.Per)
		}
		time.Sleep(t.req.Per / 10)
	}
	// A weighted count of 10 fades below 1 in nine tenths of a window.
	if lasted := time.Since(start); lasted < t.req.Per*9/10 {
		t.Errorf("a full window of %v was empty after %v", t.req.Per, lasted)
	}
}

func retryAfterSuffices(t tester) {
	t.req.Per = 300 * time.Millisecond
	t.want(10, true, 0)
	for _, cost := range []uint{10, 3} {
		d := t.take(cost)
		if d.Allowed { // this machine stalled, or countsLastAWindow fails
			continue
		}
		time.Sleep(d.RetryAfter)
		if after := t.take(cost); !after.Allowed {
			t.Errorf("Take(cost %d) = %+v after waiting the RetryAfter of %+v", cost, after, d)
		}
	}
}
