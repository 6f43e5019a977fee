// Package storecheck has the tests that every store on a real server must pass, beyond
// those of storetest.
package storecheck

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/window"
)

// A Log collects the lines of a logger.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

// Write implements io.Writer.
func (l *Log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

// String returns the lines so far.
func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Want checks the number of warnings, and of other lines.
func (l *Log) Want(t *testing.T, warnings, others int) {
	t.Helper()
	if text := l.String(); strings.Count(text, "level=WARN") != warnings || strings.Count(text, "level=INFO") != others {
		t.Errorf("want %d warnings and %d other lines, got:\n%s", warnings, others, text)
	}
}

// Limiter returns a limiter of limit an hour, and its log.
func Limiter(t *testing.T, store window.Store, limit uint, optFns ...func(*window.Options)) (*window.Limiter, *Log) {
	log := new(Log)
	l, err := window.New(store, limit, time.Hour, append(optFns, func(o *window.Options) { o.Logger = log.Logger() })...)
	if err != nil {
		t.Fatal(err)
	}
	return l, log
}

// Patient is for tests that count, where a stalled machine must not pass for an outage.
func Patient(o *window.Options) { o.StoreTimeout = time.Minute }

// Flood makes n calls from each of some goroutines, and counts the outcomes.
func Flood(t *testing.T, l *window.Limiter, key string, goroutines, n int) (allowed, degraded int64) {
	var (
		wg   sync.WaitGroup
		a, d atomic.Int64
	)
	for range goroutines {
		wg.Go(func() {
			for range n {
				decision, err := l.Allow(t.Context(), key, 1)
				if err != nil {
					t.Error(err)
				}
				if decision.Allowed {
					a.Add(1)
				}
				if decision.Degraded {
					d.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return a.Load(), d.Load()
}

// Promptly fails t if f takes as long as a client's own timeout would. That the wait is
// exactly StoreTimeout is shown on a fake clock, in package window.
func Promptly(t *testing.T, f func()) {
	t.Helper()
	start := time.Now()
	f()
	if time.Since(start) > 4*time.Second {
		t.Errorf("the calls took %v", time.Since(start))
	}
}

// Outages runs the ways in which a server goes away and comes back. start returns a
// server, and what to check while it is away and once it is back.
func Outages(t *testing.T, start func(*testing.T) (server *testserver.Server, during, after func())) {
	for name, outage := range map[string][2]func(*testserver.Server){
		"Killed": {(*testserver.Server).Kill, (*testserver.Server).Start},
		"Paused": {(*testserver.Server).Pause, (*testserver.Server).Resume},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, during, after := start(t)
			outage[0](server)
			Promptly(t, during)
			outage[1](server)
			after()
		})
	}
}

// WindowOutages checks that a limiter falls back during each outage, and resumes.
func WindowOutages(t *testing.T, start func(*testing.T) (*testserver.Server, window.Store)) {
	Outages(t, func(t *testing.T) (*testserver.Server, func(), func()) {
		server, store := start(t)
		l, log := Limiter(t, store, 5)
		Flood(t, l, "before", 8, 2)
		during := func() {
			if allowed, degraded := Flood(t, l, "during", 20, 50); allowed != 5 || degraded != 1000 {
				t.Errorf("of 1000 calls, %d were allowed and %d degraded", allowed, degraded)
			}
		}
		after := func() {
			AwaitRecovery(t, l)
			if allowed, degraded := Flood(t, l, "after", 8, 2); allowed != 5 || degraded != 0 {
				t.Errorf("afterwards, %d were allowed and %d degraded", allowed, degraded)
			}
			log.Want(t, 1, 1)
		}
		return server, during, after
	})
}

// AwaitRecovery returns when l reaches its store.
func AwaitRecovery(t *testing.T, l *window.Limiter) {
	testserver.Eventually(t, "limiting to resume", func() bool {
		_, degraded := Flood(t, l, "probe", 1, 1)
		return degraded == 0
	})
}

const addrVariable = "RETRYQUOTA_TEST_SERVER"

// ChildAddr returns the server's address in a process that Child started, and otherwise "".
func ChildAddr() string { return os.Getenv(addrVariable) }

// Child returns a command that runs t's test again, as a process that is a client of addr.
func Child(t *testing.T, addr string) *exec.Cmd {
	name, _, _ := strings.Cut(t.Name(), "/")
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+name+"$")
	cmd.Env = append(os.Environ(), addrVariable+"="+addr, "GORACE=atexit_sleep_ms=0") // or it sleeps for 1 s at exit
	return cmd
}

// ProcessLimit is what the processes of EightProcesses share.
const ProcessLimit = 1000

// BeOneOfEight is the work of a child of EightProcesses.
func BeOneOfEight(t *testing.T, store window.Store) {
	l, _ := Limiter(t, store, ProcessLimit, Patient)
	fmt.Println(Flood(t, l, "shared", 8, 50))
}

// EightProcesses checks that eight children get exactly ProcessLimit between them.
func EightProcesses(t *testing.T, addr string) {
	var (
		wg    sync.WaitGroup
		total atomic.Int64
	)
	for range 8 {
		wg.Go(func() {
			var allowed, degraded int64
			out, err := Child(t, addr).Output()
			_, scanErr := fmt.Sscan(string(out), &allowed, &degraded)
			if err := errors.Join(err, scanErr); err != nil || degraded != 0 {
				t.Errorf("a process said %q: %v", out, err)
			}
			total.Add(allowed)
		})
	}
	wg.Wait()
	if total.Load() != ProcessLimit {
		t.Errorf("%d allowed, want %d", total.Load(), ProcessLimit)
	}
}

// ForeignKey checks what happens to the key "taken" when its stored key holds other data.
func ForeignKey(t *testing.T, store window.Store, storedKey string) {
	l, log := Limiter(t, store, 2, Patient)
	if allowed, degraded := Flood(t, l, "taken", 4, 2); allowed != 2 || degraded != 8 {
		t.Errorf("for the foreign key, %d were allowed and %d degraded", allowed, degraded)
	}
	if allowed, degraded := Flood(t, l, "free", 4, 2); allowed != 2 || degraded != 0 {
		t.Errorf("for another key, %d were allowed and %d degraded", allowed, degraded)
	}
	log.Want(t, 1, 0)
	if !strings.Contains(log.String(), storedKey) {
		t.Errorf("the warning does not name %s", storedKey)
	}
}

// TakenKey is where format 1 stores the key "taken" of a window of one hour.
const TakenKey = "retryquota:1:window:3600000000000:s:99341d56cc28805370b9f449c044a4cf00a1e7eb003362116c814fd96899c55c"

// OpensFormat1 checks that counts count in full as the first release wrote them. These keys
// and values were read from its servers, after costs of 4 and, two buckets later, of 3. Only
// the bucket's number is moved to the present.
func OpensFormat1(t *testing.T, store window.Store, set func(key, value string)) {
	set(TakenKey, fmt.Sprintf("rqw1 %d 3 4 0 4", time.Now().Unix()/180))
	l, _ := Limiter(t, store, 10, Patient)
	if allowed, degraded := Flood(t, l, "taken", 1, 10); allowed != 3 || degraded != 0 {
		t.Errorf("%d were allowed and %d degraded, want 3 and 0", allowed, degraded)
	}

	// The count of 4 is 21 buckets old, and has left the window.
	set(strings.Replace(TakenKey, "3600", "7200", 1), fmt.Sprintf("rqw1 %d 3 4 0 4", time.Now().Unix()/360-19))
	d, err := store.Take(t.Context(), window.Request{Key: "taken", Cost: 8, Limit: 10, Per: 2 * time.Hour})
	if err != nil || d != (window.Decision{Remaining: 7, RetryAfter: d.RetryAfter}) {
		t.Errorf("old counts that are leaving the window: %+v, %v", d, err)
	}
	if d.RetryAfter > 12*time.Minute {
		t.Errorf("old counts leave the window in %v", d.RetryAfter)
	}

	const day = 24 * 60 * 60
	now := time.Now().Unix()
	set(strings.Replace(TakenKey, "3600000000000:s", "86400000000000:w", 1), fmt.Sprintf("rqw1 %d 3 4 4", now/day))
	d, err = store.Take(t.Context(), window.Request{Key: "taken", Limit: 10, Per: 24 * time.Hour, Weighted: true})
	if want := 10 - 3 - uint(4*(day-now%day-1)/day); err != nil || d.Remaining != want {
		t.Errorf("a weighted window: %+v, %v, want %d remaining", d, err, want)
	}
}

// RejectsNilClient checks that construct panics, and says why.
func RejectsNilClient(t *testing.T, construct func()) {
	t.Helper()
	defer func() {
		if got := fmt.Sprint(recover()); !strings.HasSuffix(got, "the client is nil") {
			t.Errorf("got the panic %s", got)
		}
	}()
	construct()
}
