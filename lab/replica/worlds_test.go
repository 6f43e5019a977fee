package replica

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A world is steady traffic to a service that is healthy at first, and then falls sick.
type world struct {
	name        string
	fails       fault
	http2, post bool
	base        func() http.RoundTripper // nil for the client's own

	burst              int           // calls that are made at once beforehand, to fill the pool
	rate               int           // calls a second; 200 if not set
	latency, handshake time.Duration // of a success, 30 ms if not set; and what is added to TLS's
}

// A fault reports whether a sick service fails a request, which it does at once.
type fault func(conn, request int64) bool

func oneReplicaInFour(conn, _ int64) bool     { return conn%4 == 0 }
func oneRequestInThree(_, request int64) bool { return atRandom(request, 3) }
func oneRequestInTen(_, request int64) bool   { return atRandom(request, 10) }
func everyRequest(_, _ int64) bool            { return true }

func atRandom(request int64, oneIn int) bool {
	return rand.New(rand.NewPCG(uint64(request), 1)).IntN(oneIn) == 0
}

// A result is about the time from when the service fell sick.
type result struct {
	calls, lost, requests, conns int64
	length                       time.Duration
}

func (r result) percentLost() float64    { return 100 * float64(r.lost) / float64(r.calls) }
func (r result) connsPerSecond() float64 { return float64(r.conns) / r.length.Seconds() }

func (r result) String() string {
	return fmt.Sprintf("%.1f%%; %.2f; %.1f", r.percentLost(), float64(r.requests)/float64(r.calls), r.connsPerSecond())
}

func (w *world) run(t *testing.T, c client) result {
	latency := cmp.Or(w.latency, 30*time.Millisecond)
	healthy, sick := 300*time.Millisecond, time.Second
	underWay := make(chan struct{}, 16) // on a machine that is short of time, calls must not pile up
	if *full {
		healthy, sick, underWay = 2*time.Second+latency, 20*time.Second, make(chan struct{}, math.MaxInt32)
	}
	var isSick atomic.Bool
	var filling sync.WaitGroup
	filling.Add(w.burst)
	s := newService(t, w.http2, w.handshake, func(conn, request int64, rw http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if isSick.Load() && w.fails(conn, request) {
			answer(rw, http.StatusServiceUnavailable)
			return
		}
		if request > 1 && request <= 1+int64(w.burst) {
			filling.Done()
			filling.Wait()
		}
		time.Sleep(latency)
		answer(rw, http.StatusOK)
	})
	defer s.stop()

	send, gap := c(w, s.URL), time.Second/time.Duration(cmp.Or(w.rate, 200))
	var calls sync.WaitGroup
	traffic := func(length time.Duration, lost *atomic.Int64) {
		for start, i := time.Now(), time.Duration(0); i < length/gap; i++ {
			// A machine that has stalled carries on from there, and does not make up for it in a burst.
			wait := time.Until(start.Add(i * gap))
			if wait < -20*time.Millisecond {
				start = start.Add(-wait)
			}
			time.Sleep(wait)
			underWay <- struct{}{}
			calls.Go(func() {
				defer func() { <-underWay }()
				if !send(t.Context()) {
					lost.Add(1)
				}
			})
		}
	}
	var lost atomic.Int64
	send(t.Context()) // so that HTTP/2 keeps the first connection, which is the sick replica's
	for range w.burst {
		calls.Go(func() { send(t.Context()) })
	}
	calls.Wait()
	traffic(healthy, new(atomic.Int64))
	conns, requests, start := s.conns.Load(), s.requests.Load(), time.Now()
	isSick.Store(true)
	traffic(sick, &lost)
	r := result{calls: int64(sick / gap), conns: s.conns.Load() - conns, length: time.Since(start)}
	calls.Wait()
	r.lost, r.requests = lost.Load(), s.requests.Load()-requests
	return r
}

// A goal is what a client must achieve in a world. Its figures are for the full length.
type goal struct {
	world
	percentLost    float64 // the most; 0 for any
	connsPerSecond float64 // likewise
	sdk            bool    // it holds under Attach too
	onlyInFull     bool    // it needs the length, or more of the machine
}

func poolOf(idle int) func() http.RoundTripper { return func() http.RoundTripper { return pool(idle) } }

var goals = []goal{
	{world: world{name: "HTTP/1.1", fails: oneReplicaInFour}, percentLost: 1, sdk: true},
	{world: world{name: "A base that clones", fails: oneReplicaInFour, base: func() http.RoundTripper { return cloning(pool(100)) }}, percentLost: 1},
	{world: world{name: "A pool of 200", fails: oneReplicaInFour, base: poolOf(200), burst: 200}, percentLost: 1, onlyInFull: true},
	{world: world{name: "The same, kept busy by calls of 1 s", fails: oneReplicaInFour, base: poolOf(200), latency: time.Second}, onlyInFull: true},
	{world: world{name: "A pool of 2", fails: oneReplicaInFour, base: poolOf(2)}, onlyInFull: true},
	{world: world{name: "HTTP/2", fails: oneReplicaInFour, http2: true}, percentLost: 1},
	{world: world{name: "POSTs", fails: oneReplicaInFour, post: true}, percentLost: 10},
	{world: world{name: "10% of all requests fail", fails: oneRequestInTen}, connsPerSecond: 10, onlyInFull: true},
	{world: world{name: "All requests fail", fails: everyRequest}, connsPerSecond: 10, onlyInFull: true},
	{world: world{name: "10% fail; 2,000 calls/s", fails: oneRequestInTen, rate: 2000, handshake: 30 * time.Millisecond}, connsPerSecond: 10, onlyInFull: true},
	{
		world:          world{name: "10% fail; 2,000 calls/s; HTTP/2", fails: oneRequestInTen, http2: true, rate: 2000, handshake: 30 * time.Millisecond},
		connsPerSecond: 100, onlyInFull: true,
	},
}

func (g *goal) missedBy(r result) bool {
	limit := g.percentLost
	if !*full {
		limit = 2*limit + 5 // the first moments weigh more in a short run, and the machine may be busy
	}
	return g.percentLost > 0 && r.percentLost() >= limit || g.connsPerSecond > 0 && r.connsPerSecond() > g.connsPerSecond
}

func (g *goal) check(t *testing.T, who string, r result) {
	if g.missedBy(r) {
		t.Errorf("%s, %s: %v", g.name, who, r)
	}
}

// checkBriefly gives c a second run if it misses. A stall of the machine can spoil one that is so
// short, while a client that stays with the sick replica misses every time.
func (g *goal) checkBriefly(t *testing.T, who string, c client) {
	if g.missedBy(g.run(t, c)) {
		g.check(t, who, g.run(t, c))
	}
}

func TestSickReplica(t *testing.T) {
	if *full {
		printTable(t)
		return
	}
	var runs sync.WaitGroup
	for _, g := range goals {
		if !g.onlyInFull {
			runs.Go(func() { g.checkBriefly(t, "retryhttp", ours()) })
		}
		if g.sdk {
			runs.Go(func() { g.checkBriefly(t, "Attach", attached()) })
		}
	}
	// A client that stays with the sick replica loses its calls, or the above would prove nothing.
	runs.Go(func() {
		stuck := world{fails: oneReplicaInFour, http2: true}
		if r := stuck.run(t, ours(keepConnections, func(o *retry.StandardOptions) { o.BaseDelay = 0 })); r.percentLost() < 50 {
			t.Errorf("with KeepConnections: %v", r)
		}
	})
	runs.Wait()
}

func printTable(t *testing.T) {
	names := []string{"retryhttp", "KeepConnections", "go-retryablehttp", "Attach", "AWS SDK"}
	if !*alone {
		fmt.Printf("Calls lost; requests for each call; new connections a second\n\n| World | %s |\n|---|--:|--:|--:|--:|--:|\n", strings.Join(names, " | "))
	}
	for _, g := range goals {
		t.Run(g.name, func(t *testing.T) {
			if *alone {
				g.runAlone(t)
				return
			}
			clients := []client{ours(), ours(keepConnections), hashicorp, attached(), stockAWS}
			if g.base != nil || g.post || g.rate > 0 {
				clients = clients[:3] // the SDK has its own pool and methods, and is too slow for such a rate
			}
			results := g.runAll(t, clients...)
			g.check(t, names[0], results[0])
			if g.sdk {
				g.check(t, names[3], results[3])
			}
			cells := make([]string, len(names))
			for i, r := range results {
				cells[i] = r.String()
			}
			fmt.Printf("| %s | %s |\n", g.name, strings.Join(cells, " | "))
		})
	}
}

func (g *goal) runAlone(t *testing.T) {
	r := g.run(t, ours())
	t.Logf("retryhttp: %v", r)
	g.check(t, "retryhttp", r)
	if g.sdk {
		r = g.run(t, attached())
		t.Logf("Attach: %v", r)
		g.check(t, "Attach", r)
	}
}

// runAll gives each client a service of its own. They run at once, if their traffic is light.
func (w *world) runAll(t *testing.T, clients ...client) []result {
	results := make([]result, len(clients))
	var runs sync.WaitGroup
	for i, c := range clients {
		runs.Go(func() { results[i] = w.run(t, c) })
		if w.rate > 0 {
			runs.Wait()
		}
	}
	runs.Wait()
	return results
}

// Where each request is balanced on its own, no connection is sick. The quota cannot tell one
// sick replica in three from an overload, unless a retry is made cheaper.
func TestBalancingEachRequest(t *testing.T) {
	w := world{fails: oneRequestInThree}
	names := []string{"retryhttp", "RetryCost 1", "go-retryablehttp", "AWS SDK"}
	clients := []client{ours(), ours(func(o *retry.StandardOptions) { o.RetryCost = 1 }), hashicorp, stockAWS}
	if !*full {
		t.Parallel()
		clients = clients[:2]
	}
	results := w.runAll(t, clients...)
	for i, r := range results {
		t.Logf("%s: %v", names[i], r)
	}
	// Three attempts lose one call in 27.
	if byDefault, cheap := results[0], results[1]; cheap.percentLost() > 10 || *full && byDefault.percentLost() < 2*cheap.percentLost() {
		t.Errorf("the default gave %v, and the cheaper retry %v", byDefault, cheap)
	}
}
