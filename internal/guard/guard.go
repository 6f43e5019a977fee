// Package guard stands between callers and a remote store that may fail or hang.
package guard

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// ProbeInterval is the pause between tries of a store that is down.
	ProbeInterval = time.Second

	// maxProbes bounds the calls left behind in a store that never returns.
	maxProbes = 16

	// foreignInterval is the least time between warnings about foreign data.
	foreignInterval = time.Minute
)

var (
	// ErrDown is returned, without trying the store, while it is down.
	ErrDown = errors.New("the store is down")

	// ErrForeignData is a fault of one key, not of the store.
	ErrForeignData = errors.New("the key holds someone else's data")
)

// A Guard times out calls to one store, notices when it goes down and comes back,
// logs both, and in between lets only an occasional probe through.
type Guard struct {
	timeout time.Duration // 0 for none
	logger  *slog.Logger
	start   time.Time // all times are since this

	// phase counts the changes between up (even) and down (odd). A call's result
	// changes it only if it has not changed since the call began.
	phase atomic.Uint64

	// backlogAt is when a call that had waited long was last answered.
	backlogAt atomic.Int64

	mu          sync.Mutex
	nextProbe   time.Duration
	probes      int // still running
	nextForeign time.Duration
}

// New returns a Guard for a store that is up.
func New(timeout time.Duration, logger *slog.Logger) *Guard {
	return &Guard{timeout: timeout, logger: logger, start: time.Now()}
}

// Down reports whether the store is taken to be down.
func (g *Guard) Down() bool { return g.phase.Load()%2 == 1 }

// Call returns fn's results, or ErrDown, or an error when fn times out or ctx ends.
//
// fn runs in a goroutine, since clients ignore contexts. It is not told when ctx
// ends, only when it times out: a store that hangs must be noticed even if every
// caller is less patient than the timeout.
func Call[T any](ctx context.Context, g *Guard, fn func(context.Context) (T, error)) (T, error) {
	phase := g.phase.Load()
	probe := phase%2 == 1
	if probe && !g.beginProbe() {
		var none T
		return none, ErrDown
	}
	return run(ctx, g, phase, probe, fn)
}

// Insist is Call, except that it tries a store that is down too.
func Insist[T any](ctx context.Context, g *Guard, fn func(context.Context) (T, error)) (T, error) {
	return run(ctx, g, g.phase.Load(), false, fn)
}

// A call ends once: with fn's results or with a timeout, whichever is first.
type call[T any] struct {
	g     *Guard
	phase uint64
	began time.Duration

	ctx    context.Context // fn's
	cancel context.CancelFunc

	mu    sync.Mutex
	timer *time.Timer
	due   time.Duration
	ended bool

	done   chan struct{} // closed when result and err are set
	result T
	err    error
}

func run[T any](ctx context.Context, g *Guard, phase uint64, probe bool, fn func(context.Context) (T, error)) (T, error) {
	c := &call[T]{g: g, phase: phase, began: time.Since(g.start), done: make(chan struct{})}
	c.ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	if g.timeout > 0 {
		c.mu.Lock()
		c.due, c.timer = c.began+g.timeout, time.AfterFunc(g.timeout, c.expire)
		c.mu.Unlock()
	}
	go func() {
		var result T
		var err error
		defer func() {
			if p := recover(); p != nil { // nobody could recover it from this goroutine
				err = fmt.Errorf("the store panicked: %v", p)
			}
			if probe {
				g.endProbe()
			}
			c.end(result, err)
		}()
		result, err = fn(c.ctx)
	}()
	select {
	case <-c.done:
		return c.result, c.err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}

// expire times the call out, unless the wait is no sign of a failure: the store is
// working through a queue, or this process was frozen or starved and is late itself.
func (c *call[T]) expire() {
	g, now := c.g, time.Since(c.g.start)
	backlogAt := time.Duration(g.backlogAt.Load())
	c.mu.Lock()
	excused := !c.ended && (backlogAt > c.began && now-backlogAt < g.timeout/2 || now-c.due > g.timeout/2)
	if excused {
		c.due = now + g.timeout/2
		c.timer.Reset(g.timeout / 2)
	}
	c.mu.Unlock()
	if !excused {
		var none T
		c.end(none, fmt.Errorf("no answer within %v", g.timeout))
	}
}

func (c *call[T]) end(result T, err error) {
	c.mu.Lock()
	late := c.ended
	c.ended = true
	if c.timer != nil {
		c.timer.Stop()
	}
	c.mu.Unlock()
	if late {
		return
	}
	c.result, c.err = result, err
	c.g.record(c.ctx, c.phase, c.began, err)
	c.cancel()
	close(c.done)
}

// record draws the consequences of a call's end.
func (g *Guard) record(ctx context.Context, phase uint64, began time.Duration, err error) {
	now, wasDown := time.Since(g.start), phase%2 == 1
	foreign := errors.Is(err, ErrForeignData)
	if err != nil && !foreign {
		g.mu.Lock()
		g.nextProbe = now + ProbeInterval
		g.mu.Unlock()
		if !wasDown && g.phase.CompareAndSwap(phase, phase+1) {
			g.logger.WarnContext(ctx, "retryquota: the store is down; using this process's fallback", "error", err.Error())
		}
		return
	}
	if now-began >= g.timeout/2 {
		g.backlogAt.Store(int64(now))
	}
	if wasDown && g.phase.CompareAndSwap(phase, phase+1) {
		g.logger.InfoContext(ctx, "retryquota: the store is back")
	}
	if foreign && g.claim(&g.nextForeign, now, foreignInterval) {
		g.logger.WarnContext(ctx, "retryquota: leaving a key alone; using this process's fallback for it", "error", err.Error())
	}
}

// claim reports whether now has reached *next, and if so moves that on by interval.
func (g *Guard) claim(next *time.Duration, now, interval time.Duration) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if now < *next {
		return false
	}
	*next = now + interval
	return true
}

func (g *Guard) beginProbe() bool {
	now := time.Since(g.start)
	g.mu.Lock()
	defer g.mu.Unlock()
	if now < g.nextProbe || g.probes == maxProbes {
		return false
	}
	g.nextProbe = now + ProbeInterval
	g.probes++
	return true
}

func (g *Guard) endProbe() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.probes--
}
