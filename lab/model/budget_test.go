package model

import (
	"errors"
	"math"
	"math/big"
	"testing"
	"time"

	"github.com/retryquota/retryquota/budget"
)

func bigOf(n uint64) *big.Int { return new(big.Int).SetUint64(n) }

func TestBucketMatchesItsModel(t *testing.T) {
	for seed := range uint64(500) {
		rng := seeded(seed)
		number := func() uint64 {
			return pick(rng, rng.Uint64N(10), rng.Uint64N(1000), rng.Uint64(), math.MaxUint64-rng.Uint64N(3))
		}
		b := budget.NewBucket(number(), number(), number())
		capacity, amount, interval := bigOf(b.Capacity()), bigOf(b.RefillAmount()), bigOf(b.RefillInterval())

		tokens, latest := capacity, new(big.Int)
		tokensAt := func(now *big.Int) *big.Int {
			n := new(big.Int).Sub(new(big.Int).Div(now, interval), new(big.Int).Div(latest, interval))
			if n.Sign() < 0 {
				return tokens
			}
			if n.Add(tokens, n.Mul(n, amount)).Cmp(capacity) > 0 {
				return capacity
			}
			return n
		}
		var now uint64
		for range 100 {
			now = pick(rng, now, now+rng.Uint64N(300), now+b.RefillInterval(), now-rng.Uint64N(300), number())
			cost, have := pick(rng, number(), rng.Uint64N(b.Capacity())), tokensAt(bigOf(now))
			enough := func(wait uint64) bool {
				return tokensAt(new(big.Int).Add(bigOf(now), bigOf(wait))).Cmp(bigOf(cost)) >= 0
			}

			wait, ok := b.RetryAfter(now, cost)
			suffices, shortest := enough(wait) || wait == math.MaxUint64, wait == 0 || !enough(wait-1)
			exact, before := suffices && shortest, b
			var wrong string
			switch {
			case ok != (cost <= b.Capacity()), ok && !exact:
				wrong = "RetryAfter"
			case b.Available(now) != have.Uint64():
				wrong = "Available"
			case b.TryAcquire(now, cost) != enough(0):
				wrong = "TryAcquire"
			}
			if wrong != "" {
				t.Fatalf("seed %d: %s is wrong for %+v at %d, for %d: the wait is %d, %v, and the model has %v", seed, wrong, before, now, cost, wait, ok, have)
			}
			if enough(0) {
				tokens = new(big.Int).Sub(have, bigOf(cost))
				if bigOf(now).Cmp(latest) > 0 {
					latest = bigOf(now)
				}
			}
		}
	}
}

// The model holds fractions of tokens exactly, so matching it means that nothing is
// admitted above capacity + rate x time, and that no fraction is lost.
func TestBudgetMatchesItsModel(t *testing.T) {
	const century = 100 * 365 * 24 * time.Hour
	for seed := range uint64(400) {
		rng := seeded(seed)
		rate := pick(rng, big.NewRat(1, 86400), big.NewRat(1e9, 1), big.NewRat(1+rng.Int64N(1e9), 1), big.NewRat(1+rng.Int64N(1000), 1+rng.Int64N(1000)))
		perSecond, _ := rate.Float64()
		perNanosecond := new(big.Rat).Quo(rate, big.NewRat(1e9, 1))
		capacity := pick[uint](rng, 1, 60, 10_000)

		clock := budget.NewManualClock(time.Unix(0, 0))
		b, err := budget.New(func(o *budget.Options) { o.Capacity, o.PerSecond, o.Clock = capacity, perSecond, clock })
		if err != nil {
			t.Fatal(err)
		}
		full := big.NewRat(int64(capacity), 1)
		tokens, latest := new(big.Rat).Set(full), clock.Now()
		advance := func(d time.Duration) {
			clock.Advance(d)
			if clock.Now().After(latest) {
				tokens.Add(tokens, new(big.Rat).Mul(perNanosecond, big.NewRat(int64(clock.Now().Sub(latest)), 1)))
				latest = clock.Now()
				if tokens.Cmp(full) > 0 {
					tokens.Set(full)
				}
			}
		}
		consume := func(cost uint) (wait time.Duration) {
			want := big.NewRat(int64(cost), 1)
			var exhausted budget.ExhaustedError
			if refused := errors.As(b.TryConsume(cost), &exhausted); refused != (tokens.Cmp(want) < 0) {
				t.Fatalf("seed %d, rate %v: cost %d with %v tokens: refused is %v", seed, rate, cost, tokens.FloatString(9), refused)
			} else if !refused {
				tokens.Sub(tokens, want)
			}
			return exhausted.RetryAfter
		}
		perToken := max(int64(1e9/perSecond), 1)
		for range 100 {
			advance(pick(rng, 0, 1, time.Duration(rng.Int64N(perToken)), time.Duration(rng.Int64N(3*perToken)), -time.Duration(rng.Int64N(perToken))))
			if rng.IntN(30) == 0 {
				advance(century)
			}
			cost := 1 + rng.UintN(capacity)
			if wait := consume(cost); wait > 0 && rng.IntN(2) == 0 {
				advance(wait - 1)
				if consume(cost) != 1 {
					t.Fatalf("seed %d: a RetryAfter of %v was not exact", seed, wait)
				}
				advance(1)
				if consume(cost) != 0 {
					t.Fatalf("seed %d: a RetryAfter of %v did not suffice", seed, wait)
				}
			}
		}
	}
}
