package retryhttp

import (
	"cmp"
	"math"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/retry"
)

const (
	maxHosts = 4096

	// failureHalfLife is near the time that the default quota takes to trickle
	// half full, after which forgetting a host gives little away.
	failureHalfLife = 4 * time.Minute
)

// A hostTable holds the retryer of each host.
type hostTable struct {
	newRetryer func(host string) *retry.Standard

	// These map canonical names to *host, without and with TLS. There are two
	// because a name leaves out its scheme's default port.
	plain, secure sync.Map

	mu  sync.Mutex // held to change the maps
	all []*host
}

type host struct {
	name    string
	home    *sync.Map
	once    sync.Once
	retryer *retry.Standard
	reused  atomic.Bool // since the last eviction

	mu       sync.Mutex
	failures float64 // as of failedAt; halves with each failureHalfLife
	failedAt time.Time
}

func (t *hostTable) get(u *url.URL) *host {
	home, defaultPort := &t.plain, "80"
	if u.Scheme == "https" {
		home, defaultPort = &t.secure, "443"
	}
	found, ok := home.Load(u.Host) // most URLs are canonical already
	if !ok {
		name := canonical(u, defaultPort)
		if found, ok = home.Load(name); !ok {
			found = t.add(home, name)
		}
	}
	h := found.(*host)
	if ok && !h.reused.Load() {
		h.reused.Store(true)
	}
	h.once.Do(func() {
		defer func() { // also after a panic, which must not break the host for good
			if h.retryer == nil {
				h.retryer = retry.NewStandard(func(o *retry.StandardOptions) { o.Name = h.name })
			}
		}()
		if t.newRetryer != nil {
			h.retryer = t.newRetryer(h.name)
		}
	})
	return h
}

func canonical(u *url.URL, defaultPort string) string {
	name, port := strings.TrimSuffix(strings.ToLower(u.Hostname()), "."), u.Port()
	if strings.Contains(name, ":") {
		name = "[" + name + "]"
	}
	if port != "" && port != defaultPort {
		name += ":" + port
	}
	return name
}

func (t *hostTable) add(home *sync.Map, name string) any {
	// The clone lets go of the URL, which name is a part of.
	h := &host{name: strings.Clone(name), home: home}
	t.mu.Lock()
	defer t.mu.Unlock()
	found, loaded := home.LoadOrStore(h.name, h)
	if !loaded {
		if len(t.all) == maxHosts {
			t.evict()
		}
		t.all = append(t.all, h)
	}
	return found
}

// evict forgets the quarter of the hosts whose quotas have least to remember.
// Going by age instead would hand a failing host a fresh quota after any crawl.
func (t *hostTable) evict() {
	now := time.Now()
	worth := make(map[*host]float64, len(t.all))
	for _, h := range t.all {
		h.mu.Lock()
		worth[h] = h.failuresAt(now)
		h.mu.Unlock()
		if h.reused.Swap(false) {
			worth[h] += 0.5 // a busy host's savings count too, for less than one failure
		}
	}
	slices.SortStableFunc(t.all, func(a, b *host) int { return cmp.Compare(worth[a], worth[b]) })
	for _, h := range t.all[:maxHosts/4] {
		h.home.Delete(h.name)
	}
	t.all = slices.Delete(t.all, 0, maxHosts/4)
}

func (h *host) noteFailure() {
	now := time.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failures, h.failedAt = h.failuresAt(now)+1, now
}

func (h *host) failuresAt(now time.Time) float64 {
	return h.failures * math.Exp2(-now.Sub(h.failedAt).Seconds()/failureHalfLife.Seconds())
}
