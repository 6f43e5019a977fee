package chains

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

var errDown = errors.New("down")

// protocols gives the links of the longest chain, from the top. Shorter chains use the first of them.
var protocols = map[string][]link{
	"HTTP":             {overHTTP, overHTTP, overHTTP, overHTTP},
	"gRPC":             {overGRPC, overGRPC, overGRPC, overGRPC},
	"gRPC streams":     {overStream, overStream, overStream, overStream},
	"mixed":            {overHTTP, overGRPC, overHTTP, overStream},
	"stock gRPC first": {overStockGRPC, overHTTP, overStream, overGRPC},
}

// A chain has one tier more than links: tier 0 is the caller.
type chain struct {
	links   []link
	signal  bool
	noQuota bool

	// tier is the work of each server, given the client of the next. That is nil in the last.
	tier func(ctx context.Context, n int, item string, next service) error
}

// start returns the caller's client.
func (c chain) start(t *testing.T) service {
	var client service
	for i, link := range slices.Backward(c.links) {
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			o.BaseDelay = 100 * time.Microsecond
			if c.noQuota {
				o.RateLimiter = ratelimit.None
			}
		})
		next := client
		client = link(t, func(ctx context.Context, item string) error { return c.tier(ctx, i+1, item, next) }, r, c.signal)
	}
	return client
}

// requestsPerCall makes calls, of which every hundredth needs the last tier, and that is down.
// It returns the most requests that the last tier got for one call.
func (c chain) requestsPerCall(t *testing.T, calls int) (most int64) {
	var requests atomic.Int64
	c.tier = func(ctx context.Context, n int, item string, next service) error {
		switch {
		case next == nil:
			requests.Add(1)
			return errDown
		case n == len(c.links)-1 && item == "common":
			return nil
		}
		return next(ctx, item)
	}
	call := c.start(t)
	for i := range calls {
		item := "common"
		if i%100 == 0 {
			item = "rare"
		}
		if err := call(t.Context(), item); (err != nil) != (item == "rare") {
			t.Fatalf("call %d, for a %s item: %v", i, item, err)
		}
		most = max(most, requests.Swap(0))
	}
	return most
}

func TestOnlyTheTierNextToTheFaultRetries(t *testing.T) {
	for name, links := range protocols {
		for tiers := 3; tiers <= 5; tiers++ {
			t.Run(fmt.Sprint(name, "/", tiers, " tiers"), func(t *testing.T) {
				links := links[:tiers-1]
				ours := chain{links: links, signal: true}.requestsPerCall(t, 101)
				quotasAlone := chain{links: links}.requestsPerCall(t, 1)
				neither := chain{links: links, noQuota: true}.requestsPerCall(t, 1)
				t.Logf("requests for one call: %d with the signal, %d with quotas alone, %d with neither", ours, quotasAlone, neither)
				if ours != 3 || quotasAlone < 9 || neither != int64(math.Pow(3, float64(len(links)))) {
					t.Error("want 3, at least 9, and 3 times as many for each link")
				}
			})
		}
	}
}

// Each tier in turn fails its first two requests, without calling the next.
func TestFaultBetweenUpperTiersIsRetried(t *testing.T) {
	for name, links := range protocols {
		for faulty := 1; faulty <= len(links); faulty++ {
			t.Run(fmt.Sprint(name, "/tier ", faulty), func(t *testing.T) {
				requests := make([]atomic.Int64, len(links)+1)
				call := chain{links: links, signal: true, tier: func(ctx context.Context, n int, item string, next service) error {
					if requests[n].Add(1) <= 2 && n == faulty {
						return errDown
					}
					if next == nil {
						return nil
					}
					return next(ctx, item)
				}}.start(t)
				if err := call(t.Context(), "common"); err != nil {
					t.Error(err)
				}
				for n := 1; n <= len(links); n++ {
					want := int64(1)
					if n == faulty {
						want = 3
					}
					if got := requests[n].Load(); got != want {
						t.Errorf("tier %d got %d requests, want %d", n, got, want)
					}
				}
			})
		}
	}
}

// The second server gives up on the third and answers without it. The first then fails once
// by itself, which is worth a retry. The links check that no success carries the signal.
func TestSuccessCarriesNoSignal(t *testing.T) {
	for name, links := range protocols {
		t.Run(name, func(t *testing.T) {
			var first atomic.Int64
			call := chain{links: links[:3], signal: true, tier: func(ctx context.Context, n int, item string, next service) error {
				if next == nil {
					return errDown
				}
				err := next(ctx, item)
				switch {
				case n == 2:
					return nil
				case first.Add(1) == 1:
					return errDown
				}
				return err
			}}.start(t)
			if err := call(t.Context(), "rare"); err != nil || first.Load() != 2 {
				t.Errorf("%d requests: %v", first.Load(), err)
			}
		})
	}
}
