package replica

import (
	"cmp"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A world is steady traffic to a service that is healthy at first, and then falls sick.
type world struct {
	name        string
	fails       fault
	http2, post bool

	idle   int  // the size of the base's pool; 0 for the client's own base
	clones bool // a wrapper copies each request

	burst              int           // calls that are made at once beforehand, to fill the pool
	rate               int           // calls a second; 200 if not set
	latency, handshake time.Duration // of a success, 30 ms if not set; and what is added to TLS's
}

// suitsSDK reports whether the AWS SDK can run in w. It has its own pool and methods, and is too slow for a high rate.
func (w *world) suitsSDK() bool {
	ownRequests := w.idle > 0 || w.post
	return !ownRequests && w.rate == 0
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

// serve starts the world's service: on real sockets with -full, and otherwise in memory.
func (w *world) serve(t *testing.T, h handler) *service {
	if *full {
		return newService(t, w.http2, w.handshake, h)
	}
	return newServiceInMemory(t, w.http2, h)
}

// run makes a run of c. Without -full, it is short and in fake time, so the machine's speed does not matter.
func (w *world) run(t *testing.T, c client) (r result) {
	if *full {
		return w.runFor(t, c, 2*time.Second, 20*time.Second)
	}
	synctest.Test(t, func(t *testing.T) { r = w.runFor(t, c, 300*time.Millisecond, 3*time.Second) })
	return r
}

func (w *world) runFor(t *testing.T, c client, healthy, sick time.Duration) result {
	latency := cmp.Or(w.latency, 30*time.Millisecond)
	healthy += latency
	var isSick atomic.Bool
	var filling sync.WaitGroup
	filling.Add(w.burst)
	s := w.serve(t, func(conn, request int64, rw http.ResponseWriter, r *http.Request) {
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

	send, gap := c(w, s), time.Second/time.Duration(cmp.Or(w.rate, 200))
	var calls sync.WaitGroup
	traffic := func(length time.Duration, lost *atomic.Int64) {
		for start, i := time.Now(), time.Duration(0); i < length/gap; i++ {
			// A machine that has stalled carries on from there, and does not make up for it in a burst.
			wait := time.Until(start.Add(i * gap))
			if wait < -20*time.Millisecond {
				start = start.Add(-wait)
			}
			time.Sleep(wait)
			calls.Go(func() {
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

var goals = []goal{
	{world: world{name: "HTTP/1.1", fails: oneReplicaInFour}, percentLost: 1, sdk: true},
	{world: world{name: "A base that clones", fails: oneReplicaInFour, idle: 100, clones: true}, percentLost: 1},
	{world: world{name: "A pool of 200", fails: oneReplicaInFour, idle: 200, burst: 200}, percentLost: 1, onlyInFull: true},
	{world: world{name: "The same, kept busy by calls of 1 s", fails: oneReplicaInFour, idle: 200, latency: time.Second}, onlyInFull: true},
	{world: world{name: "A pool of 2", fails: oneReplicaInFour, idle: 2}, onlyInFull: true},
	{world: world{name: "HTTP/2", fails: oneReplicaInFour, http2: true}, percentLost: 1},
	{world: world{name: "POSTs", fails: oneReplicaInFour, post: true}, percentLost: 10},
	{world: world{name: "10% of all requests fail", fails: oneRequestInTen}, connsPerSecond: 10, onlyInFull: true},
	{world: world{name: "All requests fail", fails: everyRequest}, connsPerSecond: 10, onlyInFull: true},
	{world: world{name: "10% fail; 2,000 calls/s", fails: oneRequestInTen, rate: 2000, handshake: 30 * time.Millisecond}, connsPerSecond: 10, onlyInFull: true},
	{
		world:          world{name: "10% fail; 2,000 calls/s; HTTP/2", fails: oneRequestInTen, http2: true, rate: 2000, handshake: 30 * time.Millisecond},
		connsPerSecond: 10, onlyInFull: true,
	},
}

func (g *goal) check(t *testing.T, who string, r result) {
	limit := g.percentLost
	if !*full {
		limit *= 3 // the losses come in the first moments, which weigh more in a short run
	}
	if limit > 0 && r.percentLost() >= limit {
		t.Errorf("%s, %s: too many calls were lost: %v", g.name, who, r)
	}
	if g.connsPerSecond > 0 && r.connsPerSecond() > g.connsPerSecond {
		t.Errorf("%s, %s: too many connections were made: %v", g.name, who, r)
	}
}

func TestSickReplica(t *testing.T) {
	if *full {
		printTable(t)
		return
	}
	for _, g := range goals {
		if !g.onlyInFull {
			t.Run(g.name, g.runAlone)
		}
	}
	// A client that stays with the sick replica loses its calls, or the above would prove nothing.
	stuck := world{fails: oneReplicaInFour, http2: true}
	if r := stuck.run(t, ours(keepConnections)); r.percentLost() < 50 {
		t.Errorf("with KeepConnections: %v", r)
	}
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
			if !g.suitsSDK() {
				clients = clients[:3]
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

// runAll gives each client a service of its own. On real sockets they run at once, if their traffic is light.
func (w *world) runAll(t *testing.T, clients ...client) []result {
	results := make([]result, len(clients))
	var runs sync.WaitGroup
	for i, c := range clients {
		if *full && w.rate == 0 {
			runs.Go(func() { results[i] = w.run(t, c) })
		} else {
			results[i] = w.run(t, c)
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
		clients = clients[:2]
	}
	results := w.runAll(t, clients...)
	for i, r := range results {
		t.Logf("%s: %v", names[i], r)
	}
	// Three attempts lose one call in 27.
	byDefault, cheap := results[0], results[1]
	if cheap.percentLost() > 10 {
		t.Errorf("the cheaper retry gave %v", cheap)
	}
	if *full && byDefault.percentLost() < 2*cheap.percentLost() {
		t.Errorf("the default gave %v, and the cheaper retry %v", byDefault, cheap)
	}
}
