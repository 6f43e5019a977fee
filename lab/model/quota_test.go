package model

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/retryquota/retryquota/ratelimit"
)

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

func TestTokenBucketIsLinearizable(t *testing.T) {
	type (
		level struct{ tokens, capacity uint }
		input struct {
			method string
			n      uint
		}
		output struct {
			n  uint
			ok bool
		}
	)
	step := func(l level, in input) (level, output) {
		switch in.method {
		case "Retrieve":
			if in.n > l.tokens {
				return l, output{l.tokens, false}
			}
			return level{l.tokens - in.n, l.capacity}, output{l.tokens - in.n, true}
		case "Refund":
			return level{l.tokens + min(in.n, l.capacity-l.tokens), l.capacity}, output{}
		case "Resize":
			size := max(in.n, 1)
			return level{min(l.tokens, size), size}, output{n: min(l.tokens, size)}
		}
		return l, output{n: l.tokens}
	}
	model := porcupine.Model{
		Init: func() any { return level{20, 20} },
		Step: func(state, in, out any) (bool, any) {
			next, want := step(state.(level), in.(input))
			return out == want, next
		},
	}

	overlaps := 0
	for seed := range uint64(60) {
		var (
			bucket    = ratelimit.NewTokenBucket(20)
			clock     atomic.Int64
			ready     atomic.Int64
			wg        sync.WaitGroup
			histories = make([][]porcupine.Operation, 3)
		)
		for client := range histories {
			wg.Go(func() {
				rng := seeded(seed<<8 | uint64(client))
				for ready.Add(1); ready.Load() < int64(len(histories)); { // start together
					runtime.Gosched()
				}
				for range 400 {
					in := input{
						pick(rng, "Retrieve", "Retrieve", "Refund", "Refund", "Resize", "Remaining"),
						pick(rng, rng.UintN(20), rng.UintN(20), math.MaxUint32-2+rng.UintN(5), math.MaxUint-rng.UintN(20)),
					}
					var out output
					call := clock.Add(1)
					switch in.method {
					case "Retrieve":
						out.n, out.ok = bucket.Retrieve(in.n)
					case "Refund":
						bucket.Refund(in.n)
					case "Resize":
						out.n = bucket.Resize(in.n)
					default:
						out.n = bucket.Remaining()
					}
					histories[client] = append(histories[client], porcupine.Operation{ClientId: client, Input: in, Output: out, Call: call, Return: clock.Add(1)})
				}
			})
		}
		wg.Wait()
		history := slices.Concat(histories...)
		for _, op := range history {
			if op.Return > op.Call+1 {
				overlaps++
			}
		}
		if !porcupine.CheckOperations(model, history) {
			t.Fatalf("seed %d: the history is not linearizable", seed)
		}
	}
	t.Logf("%d operations overlapped another", overlaps)
}

// The bound of docs/quota.md, over every span of a random life.
func TestElasticBound(t *testing.T) {
	type entry struct {
		at        time.Duration
		deposited uint
		lost      uint // paid for a retry that fails
		refunded  uint
		paidAt    int // the entry that paid what is refunded
	}
	for seed := range uint64(60) {
		synctest.Test(t, func(t *testing.T) {
			rng, start := seeded(seed), time.Now()
			o := ratelimit.ElasticOptions{
				Tokens:  pick[uint](rng, 0, 30, 500),
				Window:  pick(rng, 0, time.Second, 10*time.Second, 7777*time.Millisecond+3),
				Trickle: pick(rng, 0, time.Second, 13*time.Millisecond),
			}
			quota := ratelimit.NewElastic(func(opts *ratelimit.ElasticOptions) { *opts = o })
			var (
				log      []entry
				held     []entry
				releases []func() error
			)
			for range 200 {
				time.Sleep(time.Duration(rng.Int64N(int64(pick(rng, 1, 50*time.Millisecond, time.Second, 20*time.Second)))))
				e, cost := entry{at: time.Since(start)}, pick[uint](rng, 1, 5, 14)
				switch rng.IntN(5) {
				case 0, 1:
					e.deposited = rng.UintN(pick[uint](rng, 10, 5000))
					for range e.deposited {
						_ = quota.AddTokens(1)
					}
				case 2:
					for _, err := quota.GetToken(t.Context(), cost); err == nil; _, err = quota.GetToken(t.Context(), cost) {
						e.lost += cost
					}
				case 3:
					if release, err := quota.GetToken(t.Context(), cost); err == nil {
						held, releases = append(held, entry{refunded: cost, paidAt: len(log)}), append(releases, release)
					}
				case 4:
					if len(held) > 0 {
						e.refunded, e.paidAt, _ = held[0].refunded, held[0].paidAt, releases[0]()
						held, releases = held[1:], releases[1:]
					}
				}
				log = append(log, e)
			}

			for first, from := range log {
				allowance, lost := o.Tokens, uint(0)
				for _, e := range log[:first] {
					if from.at-e.at < o.Window {
						allowance += e.deposited
					}
				}
				for _, e := range log[first:] {
					allowance, lost = allowance+e.deposited, lost+e.lost
					if e.paidAt < first {
						allowance += e.refunded
					}
					trickled := 0.0
					if o.Trickle > 0 {
						trickled = float64(e.at-from.at) / float64(o.Trickle)
					}
					if float64(lost) > float64(allowance)+trickled {
						t.Fatalf("seed %d, %+v: %d tokens lost from %v to %v, above %d + %v", seed, o, lost, from.at, e.at, allowance, trickled)
					}
				}
			}
			time.Sleep(time.Hour)
			if quota.Capacity() != o.Tokens {
				t.Fatalf("seed %d: a capacity of %d after an idle hour", seed, quota.Capacity())
			}
			if o.Trickle > 0 && quota.Remaining() != o.Tokens {
				t.Fatalf("seed %d: %d tokens after an idle hour", seed, quota.Remaining())
			}
		})
	}
}
