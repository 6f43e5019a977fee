package retryhttp

import (
	"cmp"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/retry"
)

const (
	maxKeys = 4096

	// A forgotten host gets a full quota when it returns. failureHalfLife is about the time that the
	// default quota takes to trickle half full, so by then the host gains little from being forgotten.
	failureHalfLife = 4 * time.Minute
)

// A dependencyTable holds the retryer of each key.
type dependencyTable struct {
	key        func(*http.Request) string
	newRetryer func(key string) *retry.Standard

	// These map keys to *dependency: the user's keys, and hosts without and with TLS.
	// Hosts need two, because a host's name leaves out its scheme's default port.
	keyed, plain, secure sync.Map

	mu  sync.Mutex // held to change the maps
	all []*dependency
}

// A dependency is what a Transport knows of one key.
type dependency struct {
	key     string
	home    *sync.Map // the table's map that holds it
	once    sync.Once
	retryer *retry.Standard
	made    atomic.Bool // retryer is set
	reused  atomic.Bool // since the last eviction
	gzips   atomic.Bool // it has compressed a failure; see exchange.needsOwnContext

	mu       sync.Mutex
	failures float64 // as of failedAt; halves with each failureHalfLife
	failedAt time.Time
}

// get returns the dependency of req, with its retryer made.
func (t *dependencyTable) get(req *http.Request) *dependency {
	found, known := t.find(req)
	d := found.(*dependency)
	if known && !d.reused.Load() {
		d.reused.Store(true)
	}
	d.once.Do(func() { d.makeRetryer(t.newRetryer) })
	return d
}

// find returns req's *dependency, and adds one if the key is new.
func (t *dependencyTable) find(req *http.Request) (found any, known bool) {
	home, key := &t.keyed, ""
	if t.key != nil {
		key = t.key(req)
	}
	if key == "" {
		defaultPort := "80"
		home = &t.plain
		if req.URL.Scheme == "https" {
			home, defaultPort = &t.secure, "443"
		}
		if found, known := home.Load(req.URL.Host); known { // most URLs are canonical already
			return found, true
		}
		key = canonical(req.URL, defaultPort)
	}
	if found, known := home.Load(key); known {
		return found, true
	}
	return t.add(home, key), false
}

func (d *dependency) makeRetryer(newRetryer func(string) *retry.Standard) {
	defer func() { // also after a panic, which must not leave the key without a retryer
		if d.retryer == nil {
			d.retryer = retry.NewStandard()
		}
		d.retryer = d.retryer.With(func(o *retry.StandardOptions) { o.Name = cmp.Or(o.Name, d.key) })
		d.made.Store(true)
	}()
	if newRetryer != nil {
		d.retryer = newRetryer(d.key)
	}
}

// canonical returns the key of u's host: in lower case, and without a final dot or the default port.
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

// add returns key's *dependency in home, and makes one unless another request has just done so.
func (t *dependencyTable) add(home *sync.Map, key string) any {
	// key may be a substring of the URL, and the clone lets the URL be freed.
	d := &dependency{key: strings.Clone(key), home: home}
	t.mu.Lock()
	defer t.mu.Unlock()
	found, loaded := home.LoadOrStore(d.key, d)
	if !loaded {
		if len(t.all) == maxKeys {
			t.evict()
		}
		t.all = append(t.all, d)
	}
	return found
}

// list returns the dependencies that have their retryers, in order of key.
func (t *dependencyTable) list() []*dependency {
	t.mu.Lock()
	all := slices.Clone(t.all)
	t.mu.Unlock()
	all = slices.DeleteFunc(all, func(d *dependency) bool { return !d.made.Load() })
	slices.SortStableFunc(all, func(a, b *dependency) int { return cmp.Compare(a.key, b.key) })
	return all
}

// evict forgets the quarter of the keys that have failed least of late.
// Going by age instead would hand a failing host a fresh quota after any crawl.
func (t *dependencyTable) evict() {
	now := time.Now()
	worth := make(map[*dependency]float64, len(t.all))
	for _, d := range t.all {
		d.mu.Lock()
		worth[d] = d.failuresAt(now)
		d.mu.Unlock()
		if d.reused.Swap(false) {
			worth[d] += 0.5 // a busy host has saved up tokens, but that matters less than one failure
		}
	}
	slices.SortStableFunc(t.all, func(a, b *dependency) int { return cmp.Compare(worth[a], worth[b]) })
	for _, d := range t.all[:maxKeys/4] {
		d.home.Delete(d.key)
	}
	t.all = slices.Delete(t.all, 0, maxKeys/4)
}

// noteFailure is told of each failed attempt, and its response if it has one.
func (d *dependency) noteFailure(resp *http.Response) {
	if resp != nil && resp.Uncompressed {
		d.gzips.Store(true)
	}
	now := time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failures, d.failedAt = d.failuresAt(now)+1, now
}

// failuresAt returns the count of failures, decayed until now. The caller holds mu.
func (d *dependency) failuresAt(now time.Time) float64 {
	return d.failures * math.Exp2(-now.Sub(d.failedAt).Seconds()/failureHalfLife.Seconds())
}
