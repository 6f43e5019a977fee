package model

import (
	"math"
	"math/big"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/window"
)

type admission struct {
	at   time.Time
	cost uint
}

// count works the formula out from a log of every admission.
func count(req window.Request, log []admission, now time.Time) *big.Int {
	n, width := req.Buckets()
	inside, sliding := new(big.Int), new(big.Int)
	for _, a := range log {
		switch age := now.UnixNano()/int64(width) - a.at.UnixNano()/int64(width); {
		case age < int64(n):
			inside.Add(inside, bigOf(uint64(a.cost)))
		case age == int64(n):
			sliding.Add(sliding, bigOf(uint64(a.cost)))
		}
	}
	if req.Weighted {
		sliding.Mul(sliding, big.NewInt(int64(width)-now.UnixNano()%int64(width))).Div(sliding, big.NewInt(int64(width)))
	}
	return inside.Add(inside, sliding)
}

// wantNoSpanAbove checks every span of per, with both of its ends included.
func wantNoSpanAbove(t *testing.T, log []admission, limit uint, per time.Duration) {
	t.Helper()
	first, inSpan := 0, uint(0)
	for _, a := range log {
		for ; a.at.Sub(log[first].at) > per; first++ {
			inSpan -= log[first].cost
		}
		if a.cost > limit-inSpan {
			t.Fatalf("the span from %v to %v holds more than %d", log[first].at, a.at, limit)
		}
		inSpan += a.cost
	}
}

func TestWindowMatchesItsLog(t *testing.T) {
	for seed := range uint64(300) {
		synctest.Test(t, func(t *testing.T) {
			rng := seeded(seed)
			req := window.Request{
				Limit:    pick[uint](rng, 1, 2, 100, 10_000, 1e9, math.MaxUint),
				Per:      pick(rng, 7, time.Second, time.Second/3, 24*time.Hour),
				Weighted: seed%2 == 0,
			}
			l, err := window.New(window.NewMemoryStore(), req.Limit, req.Per, func(o *window.Options) { o.Weighted = req.Weighted })
			if err != nil {
				t.Fatal(err)
			}
			var log []admission
			allow := func(cost uint) window.Decision {
				room := new(big.Int).Sub(bigOf(uint64(req.Limit)), count(req, log, time.Now()))
				d, err := l.Allow(t.Context(), "key", cost)
				want := room.Cmp(bigOf(uint64(cost))) >= 0
				if want {
					log = append(log, admission{time.Now(), cost})
					room.Sub(room, bigOf(uint64(cost)))
				}
				if err != nil {
					t.Fatalf("seed %d, %+v, cost %d: %v", seed, req, cost, err)
				}
				if d.Allowed != want || uint64(d.Remaining) != room.Uint64() {
					t.Fatalf("seed %d, %+v, cost %d: %+v, want Allowed %v and Remaining %v", seed, req, cost, d, want, room)
				}
				return d
			}
			for range 100 {
				time.Sleep(time.Duration(rng.Int64N(int64(pick(rng, 1, req.Per/5, req.Per/5, req.Per, 3*req.Per)))))
				cost := 1 + rng.UintN(max(req.Limit>>rng.IntN(5), 1))
				if d := allow(cost); !d.Allowed && rng.IntN(2) == 0 {
					time.Sleep(d.RetryAfter - 1)
					if allow(cost).Allowed {
						t.Fatalf("seed %d: a RetryAfter of %v was too long", seed, d.RetryAfter)
					}
					time.Sleep(time.Nanosecond)
					if !allow(cost).Allowed {
						t.Fatalf("seed %d: a RetryAfter of %v did not suffice", seed, d.RetryAfter)
					}
				}
			}
			if !req.Weighted {
				wantNoSpanAbove(t, log, req.Limit, req.Per)
			}
		})
	}
}

func TestGreedyCallerGetsMostOfTheRate(t *testing.T) {
	const windows = 40
	for _, limit := range []uint{1, 2, 10_000} {
		for _, per := range []time.Duration{time.Second, time.Minute/7 + 1} {
			synctest.Test(t, func(t *testing.T) {
				l, _ := window.New(window.NewMemoryStore(), limit, per)
				var log []admission
				for len(log) <= windows*int(limit) {
					if err := l.Wait(t.Context(), "key", 1); err != nil {
						t.Fatal(err)
					}
					log = append(log, admission{time.Now(), 1})
				}
				wantNoSpanAbove(t, log, limit, per)
				if share := float64(windows*per) / float64(time.Since(log[0].at)); share < 0.95 {
					t.Errorf("%d in %v: got %.3f of the rate", limit, per, share)
				}
			})
		}
	}
}

func TestWindowClockJumps(t *testing.T) {
	for _, weighted := range []bool{false, true} {
		var counts window.Counts
		req, now := window.Request{Cost: 10, Limit: 10, Per: time.Minute, Weighted: weighted}, time.Unix(1_800_000_030, 0)
		counts.Take(req, now)
		req.Cost = 1
		back := now.Add(-time.Hour)
		d := counts.Take(req, back)
		if d.Allowed || counts.Take(req, now).Allowed {
			t.Errorf("weighted %v: a clock that went back minted room", weighted)
		}
		if !counts.Take(req, back.Add(d.RetryAfter)).Allowed {
			t.Errorf("weighted %v: a clock that went back waited %v in vain", weighted, d.RetryAfter)
		}
		if d := counts.Take(req, now.AddDate(100, 0, 0)); !d.Allowed || d.Remaining != 9 {
			t.Errorf("weighted %v: a century later, %+v", weighted, d)
		}
	}
}
