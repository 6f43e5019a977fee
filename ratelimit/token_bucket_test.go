package ratelimit_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/retryquota/retryquota/ratelimit"
)

// capacities are on both sides of where the bucket stops packing its state in a word.
var capacities = []uint{500, math.MaxUint32 - 1, math.MaxUint32, math.MaxUint/2 + 1, math.MaxUint}

func wantLevel(t *testing.T, b interface {
	Remaining() uint
	Capacity() uint
}, remaining, capacity uint,
) {
	t.Helper()
	if r, c := b.Remaining(), b.Capacity(); r != remaining || c != capacity {
		t.Fatalf("holds %d of %d, want %d of %d", r, c, remaining, capacity)
	}
}

func TestTokenBucket(t *testing.T) {
	for _, capacity := range capacities {
		b := ratelimit.NewTokenBucket(capacity)
		wantLevel(t, b, capacity, capacity)
		if left, ok := b.Retrieve(capacity - 3); !ok || left != 3 {
			t.Fatalf("Retrieve = %d, %v, want 3, true", left, ok)
		}
		if left, ok := b.Retrieve(4); ok || left != 3 {
			t.Fatalf("Retrieve of too many = %d, %v, want 3, false", left, ok)
		}
		b.Refund(2)
		wantLevel(t, b, 5, capacity)
		b.Refund(math.MaxUint)
		wantLevel(t, b, capacity, capacity)

		if left := b.Resize(10); left != 10 {
			t.Fatalf("Resize(10) = %d", left)
		}
		b.Resize(capacity)
		wantLevel(t, b, 10, capacity)
		b.Resize(0)
		wantLevel(t, b, 1, 1)
	}
}

func TestZeroValuesAreEmpty(t *testing.T) {
	var b ratelimit.TokenBucket
	b.Refund(5)
	wantLevel(t, &b, 0, 0)

	for _, l := range []*ratelimit.TokenRateLimit{{}, ratelimit.NewTokenRateLimit(0)} {
		_ = l.AddTokens(5)
		if _, err := l.GetToken(t.Context(), 1); !errors.Is(err, ratelimit.QuotaExceededError{Requested: 1}) {
			t.Errorf("cost 1: %v", err)
		}
		if release, err := l.GetToken(t.Context(), 0); err != nil || release() != nil {
			t.Errorf("cost 0: %v", err)
		}
	}
}

// Tokens move between the bucket and its users while Resize moves the bucket between
// its two forms, never below what exists.
func TestTokensAreConserved(t *testing.T) {
	for _, total := range capacities {
		b := ratelimit.NewTokenBucket(total)
		var (
			wg   sync.WaitGroup
			held atomic.Uint64
		)
		for seed := range uint64(8) {
			wg.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 0))
				for range 3000 {
					amount := rng.UintN(total / 3)
					if _, ok := b.Retrieve(amount); ok {
						if now := held.Add(uint64(amount)); now > uint64(total) || now < uint64(amount) {
							t.Errorf("%d tokens are out, of %d", now, total)
						}
						held.Add(-uint64(amount))
						b.Refund(amount)
					}
					if rng.IntN(20) == 0 {
						b.Resize(max(total, capacities[rng.IntN(len(capacities))]))
					}
				}
			})
		}
		wg.Wait()
		if got := b.Remaining(); got != total {
			t.Errorf("%d tokens at the end, want %d", got, total)
		}
	}
}

type quota interface {
	GetToken(context.Context, uint) (func() error, error)
	AddTokens(uint) error
	Remaining() uint
}

func forEachQuota(t *testing.T, test func(*testing.T, quota)) {
	t.Run("TokenRateLimit", func(t *testing.T) { test(t, ratelimit.NewTokenRateLimit(500)) })
	t.Run("Elastic", func(t *testing.T) {
		test(t, ratelimit.NewElastic(func(o *ratelimit.ElasticOptions) { o.Trickle = 0 }))
	})
}

func TestReleaseWorksOnce(t *testing.T) {
	forEachQuota(t, func(t *testing.T, q quota) {
		first := take(t, q, 100)
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() { _ = first() })
		}
		wg.Wait()
		for range 400 { // a stale release must not free a later token either
			take(t, q, 1)
			_ = first()
		}
		if got := q.Remaining(); got != 100 {
			t.Errorf("%d tokens remain, want 100", got)
		}
	})
}

func TestRefusalTakesNothing(t *testing.T) {
	forEachQuota(t, func(t *testing.T, q quota) {
		for _, cost := range []uint{501, 501, math.MaxUint, 502} {
			release, err := q.GetToken(t.Context(), cost)
			if want := (ratelimit.QuotaExceededError{Available: 500, Requested: cost}); release != nil || !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := q.GetToken(ctx, 1)
		var canceled interface{ CanceledError() bool }
		if !errors.Is(err, context.Canceled) {
			t.Errorf("with an ended context: %v", err)
		}
		if !errors.As(err, &canceled) || !canceled.CanceledError() {
			t.Errorf("the SDK would not know %v for a cancellation", err)
		}
		if got := q.Remaining(); got != 500 {
			t.Errorf("%d tokens remain, want 500", got)
		}
	})
}

func TestNoneNeverRefuses(t *testing.T) {
	release, err := ratelimit.None.GetToken(t.Context(), math.MaxUint)
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(release(), ratelimit.None.AddTokens(1)); err != nil {
		t.Error(err)
	}
}

func take(t *testing.T, q quota, cost uint) func() error {
	t.Helper()
	release, err := q.GetToken(t.Context(), cost)
	if err != nil {
		t.Fatal(err)
	}
	return release
}
