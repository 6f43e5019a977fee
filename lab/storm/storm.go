// Package storm simulates retry storms. It runs real retryers against a modelled server
// on the fake clock of testing/synctest, so minutes of traffic take seconds.
package storm

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A Scenario is a client's traffic, and what goes wrong with its server. Times are
// counted from the start of the fault.
type Scenario struct {
	Name, Description string
	Figures           []Figure // those that matter here

	Fault    Fault
	Latency  time.Duration
	Attempts int
	Deadline time.Duration // of each call, unless 0

	// Calls begin from Healthy before the fault until Duration after its start. They
	// arrive at random, Rate a second. Or, if Workers is set, each worker begins a call
	// as soon as its last one ends.
	Rate              float64
	Workers           int
	Healthy, Duration time.Duration

	// If Calls is set, the workers start together, and stop after that many calls in all.
	// As many workers as calls make a fan-out.
	Calls int
	Ideal time.Duration // the least time in which the server lets them finish, if known

	// Retryers is how many separate retryers the calls are dealt to. 0 means 1.
	Retryers int

	// If Handlers is set, each call needs one of that many, and fails if none is free. So
	// do OtherRate requests a second that take Latency and do not need the server.
	Handlers  int
	OtherRate float64

	// Retry and Quota change the options of retryquota. The other contenders take their
	// attempts and backoff from the same options.
	Retry []func(*retry.StandardOptions)
	Quota []func(*ratelimit.ElasticOptions)
}

// Run plays s against c. With the same seed, every contender gets the same calls, and
// each attempt of a call has the same luck with the server and with its backoff.
func Run(t *testing.T, s Scenario, c Contender, seed uint64) Result {
	sim := &simulation{Scenario: s, seed: seed}
	synctest.Test(t, func(*testing.T) {
		sim.onset = time.Now().Add(s.Healthy)
		sim.server = s.Fault()
		sim.maxAttempts = s.options().MaxAttempts
		for range max(s.Retryers, 1) {
			sim.retryers = append(sim.retryers, c.new(s))
		}
		sim.play()
		sim.result.End = sim.now()
	})
	return sim.result
}

// Repeat plays s against c with each seed from 1 to seeds.
func Repeat(t *testing.T, s Scenario, c Contender, seeds int) Results {
	results := make(Results, seeds)
	for i := range results {
		results[i] = Run(t, s, c, uint64(i+1))
	}
	return results
}

type simulation struct {
	Scenario
	seed        uint64
	onset       time.Time
	maxAttempts int
	retryers    []retryFunc
	running     sync.WaitGroup

	mu           sync.Mutex
	server       server
	callsTaken   int // of Scenario.Calls
	busyHandlers int
	callers      int // calls in progress
	result       Result
}

func (s *simulation) now() time.Duration { return time.Since(s.onset) }

// The streams of chance that one seed gives. Worker n has streamOfWorkers+n.
const (
	streamOfCalls = iota
	streamOfOthers
	streamOfWorkers
)

func (s *simulation) stream(n int) *rand.Rand { return rand.New(rand.NewPCG(s.seed, uint64(n))) }

// play sends the traffic, and returns when the last call has ended.
func (s *simulation) play() {
	switch {
	case s.Calls > 0:
		list := s.stream(streamOfCalls)
		for worker := range s.Workers {
			s.running.Go(func() { s.workThrough(list, worker) })
		}
	case s.Workers > 0:
		for worker := range s.Workers {
			s.running.Go(func() { s.loop(worker) })
		}
	default:
		s.running.Go(func() { s.arrive(s.Rate, s.stream(streamOfCalls), s.call) })
	}
	if s.OtherRate > 0 {
		s.running.Go(func() { s.arrive(s.OtherRate, s.stream(streamOfOthers), s.serveOther) })
	}
	s.running.Wait()
}

// arrive starts handle at the times of a Poisson process.
func (s *simulation) arrive(rate float64, rng *rand.Rand, handle func(id callID, caller int)) {
	for caller := 0; s.now() < s.Duration; caller++ {
		id := callID(rng.Uint64())
		s.running.Go(func() { handle(id, caller) })
		gap := min(rng.ExpFloat64()/rate, (s.Healthy+s.Duration).Seconds()+1)
		time.Sleep(time.Duration(gap * float64(time.Second)))
	}
}

func (s *simulation) loop(worker int) {
	rng := s.stream(streamOfWorkers + worker)
	time.Sleep(time.Duration(rng.Float64() * float64(s.Latency))) // real workers are not in step
	for s.now() < s.Duration {
		began := s.now()
		s.call(callID(rng.Uint64()), worker)
		if s.now() == began {
			time.Sleep(time.Millisecond) // the fake clock stands still until all goroutines wait
		}
	}
}

func (s *simulation) workThrough(list *rand.Rand, worker int) {
	time.Sleep(time.Duration(worker)) // so that no two act at one instant
	for {
		s.mu.Lock()
		s.callsTaken++
		id, done := callID(list.Uint64()), s.callsTaken > s.Calls
		s.mu.Unlock()
		if done {
			return
		}
		s.call(id, worker)
	}
}

func (s *simulation) takeHandler() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Handlers > 0 && s.busyHandlers == s.Handlers {
		return false
	}
	s.busyHandlers++
	return true
}

func (s *simulation) freeHandler() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busyHandlers--
}

func (s *simulation) serveOther(callID, int) {
	if !s.takeHandler() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.result.othersTurnedAway++
		return
	}
	defer s.freeHandler()
	time.Sleep(s.Latency)
}

func (s *simulation) call(id callID, caller int) {
	c := call{id: id, began: s.now(), failed: true}
	s.begin()
	defer s.end(&c)
	if !s.takeHandler() {
		return
	}
	defer s.freeHandler()

	ctx := context.Background()
	if s.Deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.Deadline)
		defer cancel()
	}
	var answered time.Duration
	backoffs := &jitter{call: id}
	err := s.retryers[caller%len(s.retryers)](ctx, func(ctx context.Context) error {
		if c.attempts > 0 {
			c.longestPause = max(c.longestPause, s.now()-answered)
		}
		c.attempts++
		err := s.send(ctx, request{call: id, attempt: c.attempts, now: s.now(), latency: s.Latency})
		answered = s.now()
		if err != nil {
			return &failure{err, backoffs}
		}
		return nil
	})
	c.failed = err != nil
}

func (s *simulation) send(ctx context.Context, r request) error {
	r.patience = pause.Left(ctx, time.Now())
	s.mu.Lock()
	s.result.sampleAt(r.now).Requests++
	took, err := s.server(r)
	s.mu.Unlock()
	if done, ok := errors.AsType[unfinished](err); ok {
		select {
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if ended := sleep(ctx, took); ended != nil {
		return ended
	}
	return err
}

func (s *simulation) begin() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callers++
	if s.now() >= 0 {
		s.result.mostCallers = max(s.result.mostCallers, s.callers)
	}
}

func (s *simulation) end(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callers--
	c.took = s.now() - c.began
	c.refused = c.failed && c.attempts < s.maxAttempts
	if c.failed {
		s.result.sampleAt(s.now()).Lost++
	} else {
		s.result.sampleAt(s.now()).Successes++
	}
	if c.began >= 0 {
		s.result.calls = append(s.result.calls, *c)
	}
}

// sleep waits for d, or until ctx ends. A deadline that comes at the same instant wins.
func sleep(ctx context.Context, d time.Duration) error {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= d {
		<-ctx.Done()
		return ctx.Err()
	}
	return pause.For(ctx, d)
}
