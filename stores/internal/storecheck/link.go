package storecheck

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/window"
	"github.com/retryquota/retryquota/window/storetest"
)

// A Link is the way to some servers, through a proxy for each.
type Link struct {
	RoundTrip time.Duration
	Proxies   map[string]*testserver.Proxy // by their servers' addresses
}

// NewLink returns a link that adds roundTrip on the way to each of addrs.
func NewLink(t *testing.T, roundTrip time.Duration, addrs ...string) Link {
	link := Link{roundTrip, map[string]*testserver.Proxy{}}
	for _, addr := range addrs {
		link.Proxies[addr] = testserver.NewSlowProxy(t, addr, roundTrip)
	}
	return link
}

// Each calls f for each proxy.
func (l Link) Each(f func(*testserver.Proxy)) {
	for _, p := range l.Proxies {
		f(p)
	}
}

// Together runs subtests at once. They mostly wait, and t.Parallel would run only as many
// as there are processors.
func Together(t *testing.T, subtests map[string]func(*testing.T)) {
	var wg sync.WaitGroup
	for name, test := range subtests {
		wg.Go(func() { t.Run(name, test) })
	}
	wg.Wait()
}

// A Connect returns a new process's store, on a client of its own that uses the link.
type Connect func(*testing.T, Link) window.Store

// OverLinks checks a store on the servers at addrs, over links of 0, 5 and 50 ms.
func OverLinks(t *testing.T, connect Connect, addrs ...string) {
	subtests := map[string]func(*testing.T){}
	for _, roundTrip := range []time.Duration{0, 5 * time.Millisecond, 50 * time.Millisecond} {
		for name, test := range map[string]func(*testing.T, Connect, Link){
			"Conforms":  func(t *testing.T, connect Connect, link Link) { storetest.Run(t, connect(t, link)) },
			"LostReply": lostReplyCountsOnce,
			"Faults":    exactUnderFaults,
		} {
			subtests[fmt.Sprint(roundTrip, "/", name)] = func(t *testing.T) { test(t, connect, NewLink(t, roundTrip, addrs...)) }
		}
	}
	Together(t, subtests)
}

// The calls whose replies are lost fall back, whether they were sent alone or together.
func lostReplyCountsOnce(t *testing.T, connect Connect, link Link) {
	l, _ := Limiter(t, connect(t, link), 10, Patient)
	together := func(do func(key string)) {
		var wg sync.WaitGroup
		for i := range 20 {
			wg.Go(func() { do(fmt.Sprint(t.Name(), i)) })
		}
		wg.Wait()
	}
	call := func(key string) {
		if allowed, _ := Flood(t, l, key, 1, 1); allowed != 1 {
			t.Errorf("%s was refused", key)
		}
	}
	together(call)
	link.Each(func(p *testserver.Proxy) { p.CutReplies.Store(2) })
	together(call)
	link.Each(func(p *testserver.Proxy) { p.CutReplies.Store(0) })
	together(func(key string) {
		if d, _ := l.Allow(t.Context(), key, 0); d.Remaining < 8 || d.Degraded {
			t.Errorf("%s, after 2 calls at a limit of 10: %+v", key, d)
		}
	})
}

// exactUnderFaults has four processes share keys, one after another, while connections are
// reset, the link stalls and callers leave.
func exactUnderFaults(t *testing.T, connect Connect, link Link) {
	const (
		limit, workers = 200, 16
		cost           = 5
		callsPerKey    = 64
		length         = 3 * time.Second
	)
	type ledger struct {
		allowed atomic.Int64 // by the store
		atMost  atomic.Int64 // can have been counted: all calls but those that the store refused
	}
	var (
		wg             sync.WaitGroup
		ledgers        sync.Map
		calls, refused atomic.Int64
		limiters       [4]*window.Limiter
	)
	for i := range limiters {
		limiters[i], _ = Limiter(t, connect(t, link), limit, func(o *window.Options) { o.StoreTimeout = time.Duration(i+1) * 100 * time.Millisecond })
	}
	call := func(l *window.Limiter, rng *rand.Rand) {
		key := fmt.Sprint(t.Name(), calls.Add(1)/callsPerKey)
		entry, _ := ledgers.LoadOrStore(key, new(ledger))
		book := entry.(*ledger)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		if rng.IntN(10) == 0 {
			time.AfterFunc(time.Duration(rng.Int64N(int64(2*link.RoundTrip+time.Millisecond))), cancel)
		}
		book.atMost.Add(cost)
		switch d, err := l.Allow(ctx, key, cost); {
		case err != nil || d.Degraded:
		case d.Allowed:
			if n := book.allowed.Add(cost); n > limit {
				t.Errorf("%s: %d allowed at a limit of %d", key, n, limit)
			}
		default:
			refused.Add(1)
			if n := book.atMost.Add(-cost); n < limit*9/10 {
				t.Errorf("%s: refused at a count of at most %d, and a limit of %d", key, n, limit)
			}
		}
	}
	start := time.Now()
	running := func() bool {
		if refused.Load() < 20 { // a run without refusals would show nothing
			return time.Since(start) < time.Minute
		}
		return time.Since(start) < length
	}
	for i := range workers {
		wg.Go(func() {
			for rng := rand.New(rand.NewPCG(1, uint64(i))); running(); time.Sleep(link.RoundTrip + 20*time.Millisecond) {
				call(limiters[i%len(limiters)], rng)
			}
		})
	}
	for rng, step := rand.New(rand.NewPCG(2, 0)), 0; time.Since(start) < length; step++ {
		time.Sleep(time.Duration(rng.IntN(200)) * time.Millisecond)
		link.Each(func(p *testserver.Proxy) { p.CutReplies.Store(1) })
		if step%12 == 8 {
			link.Each(func(p *testserver.Proxy) { p.Stall(300 * time.Millisecond) })
		}
	}
	wg.Wait()
	if refused.Load() < 20 {
		t.Errorf("the store refused only %d of %d calls", refused.Load(), calls.Load())
	}
}
