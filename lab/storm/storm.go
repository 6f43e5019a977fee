// Package storm simulates retry storms. It runs real retryers against a modelled server
// on the fake clock of testing/synctest, so minutes of traffic take seconds.
package storm

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// A Scenario is a client's traffic, and what goes wrong with its server. Times are
// counted from the start of the fault.
type Scenario struct {
	Name, Description string

	Fault    Fault
	Latency  time.Duration
	Attempts int

	// Calls arrive at random, Rate a second, from Healthy before the fault until Duration.
	Rate              float64
	Healthy, Duration time.Duration

	// If Workers is set, they instead share Calls calls, from a cold start.
	Workers, Calls int

	// Tokens, Window and MaxWait are the options of retryquota's quota.
	Tokens          uint
	Window, MaxWait time.Duration
}

// A Result is what was counted of the calls that began after the fault did.
type Result struct {
	Calls, Requests int
	Failed          int
	Refused         int // failed calls that had attempts left
	LastFailure     time.Duration
	End             time.Duration

	// These count all calls, for each second from FirstSecond on.
	FirstSecond                          int
	RequestsEachSecond, FailedEachSecond []int
}

// Load returns the requests for each call.
func (r Result) Load() float64 { return float64(r.Requests) / float64(r.Calls) }

// Peak returns the requests in the busiest second.
func (r Result) Peak() int { return slices.Max(r.RequestsEachSecond) }

// dice is a seeded source of chance that goroutines share.
type dice struct {
	mu  sync.Mutex
	rng *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{rng: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) roll() float64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rng.Float64()
}

// Run plays s against c. With the same seed, every contender gets the same arrivals.
func Run(t *testing.T, s Scenario, c Contender, seed uint64) Result {
	sim := &simulation{Scenario: s}
	sim.result.FirstSecond = -int((s.Healthy + time.Second - 1) / time.Second)
	synctest.Test(t, func(*testing.T) {
		sim.onset = time.Now().Add(s.Healthy)
		sim.server = s.Fault(newDice(seed, 1))
		sim.retry = c.new(s, backoff{newDice(seed, 2)})
		var wg sync.WaitGroup
		for worker := range s.Workers {
			wg.Go(func() {
				time.Sleep(time.Duration(worker)) // so that no two act at one instant
				for sim.takeJob() {
					sim.call()
				}
			})
		}
		arrivals := rand.New(rand.NewPCG(seed, 3))
		for s.Workers == 0 && sim.now() < s.Duration {
			wg.Go(sim.call)
			time.Sleep(time.Duration(arrivals.ExpFloat64() / s.Rate * float64(time.Second)))
		}
		wg.Wait()
		sim.result.End = sim.now()
	})
	return sim.result
}

type simulation struct {
	Scenario
	onset time.Time
	retry retryFunc

	mu     sync.Mutex
	server server
	jobs   int
	result Result
}

func (s *simulation) now() time.Duration { return time.Since(s.onset) }

func (s *simulation) takeJob() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.jobs++
	return s.jobs <= s.Calls
}

func (s *simulation) call() {
	began, attempts := s.now(), 0
	err := s.retry(context.Background(), func() error {
		attempts++
		return s.request()
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.tick(&s.result.FailedEachSecond)
	}
	if r := &s.result; began >= 0 {
		r.Calls, r.Requests = r.Calls+1, r.Requests+attempts
		if err != nil {
			r.Failed, r.LastFailure = r.Failed+1, s.now()
			if attempts < s.Attempts {
				r.Refused++
			}
		}
	}
}

func (s *simulation) request() error {
	s.mu.Lock()
	s.tick(&s.result.RequestsEachSecond)
	wait, err := s.server(s.now())
	s.mu.Unlock()
	time.Sleep(s.Latency + wait)
	return err
}

// tick counts one in the current second.
func (s *simulation) tick(series *[]int) {
	i := int((s.now() - time.Duration(s.result.FirstSecond)*time.Second) / time.Second)
	*series = append(*series, make([]int, max(i+1-len(*series), 0))...)
	(*series)[i]++
}
