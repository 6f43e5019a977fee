package storm

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"time"
)

// This file has servers that never refuse a request, and only get slower. Their capacity is
// unlimited before the fault. From then on it is their workers ÷ the latency, after a stall of the
// given length.

// work is how long r keeps a worker busy: half to one and a half times the latency.
func (r request) work() time.Duration {
	return time.Duration((0.5 + r.call.draw(forLatency, r.attempt)) * float64(r.latency))
}

// workerPool is workers behind a queue. They serve a request whose client has left like any other,
// unless skip is set.
func workerPool(workers int, skip bool, stall time.Duration) Fault {
	return func() server {
		free := slices.Repeat([]time.Duration{stall}, workers) // when each is done with what is queued
		return func(r request) (time.Duration, error) {
			if r.now < 0 {
				return r.work(), nil
			}
			next := slices.Index(free, slices.Min(free))
			start := max(free[next], r.now)
			if skip && start-r.now >= r.patience {
				return r.patience, nil
			}
			free[next] = start + r.work()
			return free[next] - r.now, nil
		}
	}
}

// sharing is cores that work on all requests at once, whether or not their clients have left. If
// thrash is set, a crowd also wastes their time: up to half, at 25 requests for each core.
func sharing(cores int, thrash bool, stall time.Duration) Fault {
	return func() server {
		p := &processor{cores: float64(cores), thrash: thrash}
		return func(r request) (time.Duration, error) {
			if r.now < 0 {
				return r.work(), nil
			}
			return 0, p.add(r.work(), stall-r.now)
		}
	}
}

// An unfinished is the "error" of a server that cannot tell how long a request will take, since
// later ones slow it down. It is closed when the request has succeeded.
type unfinished chan struct{}

func (unfinished) Error() string { return "unfinished" }

type processor struct {
	cores  float64
	thrash bool

	mu       sync.Mutex
	jobs     []job         // the nearest to done first
	progress time.Duration // the work that a job would have got, had it been there from the start
	at       time.Time     // of progress; in the future during a stall
	timer    *time.Timer
}

type job struct {
	doneAt time.Duration // a value of progress
	done   unfinished
}

func (p *processor) add(work, stalledFor time.Duration) unfinished {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.timer == nil {
		p.at = time.Now().Add(max(stalledFor, 0))
		p.timer = time.AfterFunc(math.MaxInt64, p.tick)
	}
	p.advance()
	j := job{p.progress + work, make(unfinished)}
	i, _ := slices.BinarySearchFunc(p.jobs, j, func(a, b job) int { return cmp.Compare(a.doneAt, b.doneAt) })
	p.jobs = slices.Insert(p.jobs, i, j)
	p.finish()
	return j.done
}

func (p *processor) tick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.advance()
	p.finish()
}

// speed is the part of a core that each job gets.
func (p *processor) speed() float64 {
	crowd := max(float64(len(p.jobs))/p.cores, 1)
	if p.thrash {
		return 1 / crowd / min(1+(crowd-1)/24, 2)
	}
	return 1 / crowd
}

func (p *processor) advance() {
	if passed := time.Since(p.at); passed > 0 {
		p.progress += time.Duration(math.Ceil(float64(passed) * p.speed()))
		p.at = time.Now()
	}
}

// finish answers the jobs that are done, and sets the timer for the next.
func (p *processor) finish() {
	for len(p.jobs) > 0 && p.jobs[0].doneAt <= p.progress {
		close(p.jobs[0].done)
		p.jobs = p.jobs[1:]
	}
	if len(p.jobs) > 0 {
		p.timer.Reset(time.Until(p.at) + time.Duration(float64(p.jobs[0].doneAt-p.progress)/p.speed()))
	}
}

// cached answers a share of the calls within a millisecond, without the server.
func (f Fault) cached(share float64) Fault {
	return func() server {
		slow := f()
		return func(r request) (time.Duration, error) {
			if r.call.among(share) {
				return ms, nil
			}
			return slow(r)
		}
	}
}

// hanging turns each failure into a request that is never answered, and varies the time of the rest.
func (f Fault) hanging() Fault {
	return func() server {
		faulty := f()
		return func(r request) (time.Duration, error) {
			if _, err := faulty(r); err != nil {
				return r.patience, nil
			}
			return r.work(), nil
		}
	}
}
