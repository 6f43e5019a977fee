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
	links    []link
	signal   bool
	inMemory bool

	// options, if set, are those of the retryer with which tier n calls the next.
	options func(n int, o *retry.StandardOptions)

	// tier is the work of each server, given the client of the next. That is nil in the last.
	tier func(ctx context.Context, n int, item string, next service) error
}

// start returns the caller's client.
func (c chain) start(t *testing.T) service {
	var client service
	for i, link := range slices.Backward(c.links) {
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			if !c.inMemory { // the clock is real
				o.BaseDelay, o.ThrottleBaseDelay = 100*time.Microsecond, 100*time.Microsecond
			}
			if c.options != nil {
				c.options(i, o)
			}
		})
		next := client
		server := func(ctx context.Context, item string) error { return c.tier(ctx, i+1, item, next) }
		client = link(t, hop{server: server, retryer: r, signal: c.signal, inMemory: c.inMemory})
	}
	return client
}

func noQuota(_ int, o *retry.StandardOptions) { o.RateLimiter = ratelimit.None }

// emptyQuotaAt keeps the quota of one tier empty.
func emptyQuotaAt(tier int) func(int, *retry.StandardOptions) {
	return func(n int, o *retry.StandardOptions) {
		if n == tier {
			o.RateLimiter = ratelimit.NewTokenRateLimit(0)
		}
	}
}

// requestsPerCall makes calls, of which every hundredth needs the last tier, and that answers with
// fault. It returns the most requests that the last tier got for one call.
func (c chain) requestsPerCall(t *testing.T, calls int, fault error) (most int64) {
	var requests atomic.Int64
	c.tier = func(ctx context.Context, n int, item string, next service) error {
		switch {
		case next == nil:
			requests.Add(1)
			return fault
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

// everyChain runs test on chains of 3, 4 and 5 tiers, over each of the protocols.
func everyChain(t *testing.T, test func(t *testing.T, links []link)) {
	for name, links := range protocols {
		for tiers := 3; tiers <= 5; tiers++ {
			t.Run(fmt.Sprint(name, "/", tiers, " tiers"), func(t *testing.T) { test(t, links[:tiers-1]) })
		}
	}
}

func TestOnlyTheTierNextToTheFaultRetries(t *testing.T) {
	everyChain(t, func(t *testing.T, links []link) {
		ours := chain{links: links, signal: true}.requestsPerCall(t, 101, errDown)
		quotasAlone := chain{links: links}.requestsPerCall(t, 1, errDown)
		neither := chain{links: links, options: noQuota}.requestsPerCall(t, 1, errDown)
		t.Logf("requests for one call: %d with the signal, %d with quotas alone, %d with neither", ours, quotasAlone, neither)
		if ours != 3 {
			t.Errorf("%d requests with the signal, want 3", ours)
		}
		if quotasAlone < 9 {
			t.Errorf("%d requests with quotas alone, want at least 9", quotasAlone)
		}
		if want := int64(math.Pow(3, float64(len(links)))); neither != want {
			t.Errorf("%d requests with plain retries, want %d", neither, want)
		}
	})
}

// hidingErrors is l with a server that answers every failure with its own 503 or Unavailable.
func hidingErrors(l link) link {
	return func(t *testing.T, h hop) service {
		server := h.server
		h.server = func(ctx context.Context, item string) error {
			if server(ctx, item) != nil {
				return errDown
			}
			return nil
		}
		return l(t, h)
	}
}

func TestThrottleIsRetriedByOneTier(t *testing.T) {
	everyChain(t, func(t *testing.T, links []link) {
		links = slices.Clone(links)
		for i := range len(links) - 1 {
			links[i] = hidingErrors(links[i])
		}
		if got := (chain{links: links, signal: true}).requestsPerCall(t, 1, throttle(0)); got != 3 {
			t.Errorf("%d requests for one call", got)
		}
	})
}

// Each tier passes the throttle on with its wait, as a proxy does.
func TestForwardedWaitDoesNotInviteARetry(t *testing.T) {
	for _, protocol := range []string{"HTTP", "gRPC", "gRPC streams"} {
		for tiers := 3; tiers <= 5; tiers++ {
			if got := (chain{links: protocols[protocol][:tiers-1], signal: true}).requestsPerCall(t, 1, throttle(0)); got != 3 {
				t.Errorf("%s, %d tiers: %d requests for one call", protocol, tiers, got)
			}
		}
	}
}

func TestTierWithAnEmptyQuotaLeavesTheRetryToTheOneAbove(t *testing.T) {
	everyChain(t, func(t *testing.T, links []link) {
		for tier := range links {
			if got := (chain{links: links, signal: true, options: emptyQuotaAt(tier)}).requestsPerCall(t, 1, errDown); got != 3 {
				t.Errorf("tier %d has no tokens: %d requests for one call", tier, got)
			}
		}
	})
}

func TestSignalCrossesATierThatCannotRetry(t *testing.T) {
	oneAttempt := func(n int, o *retry.StandardOptions) {
		if n == 1 {
			o.MaxAttempts = 1
		}
	}
	for name, c := range map[string]chain{
		"a stream that has had its headers": {links: []link{overHTTP, overCommittedStream, overGRPC}},
		"one attempt, over HTTP":            {links: []link{overGRPC, overHTTP, overGRPC}, options: oneAttempt},
		"one attempt, over gRPC":            {links: []link{overHTTP, overGRPC, overHTTP}, options: oneAttempt},
	} {
		c.signal = true
		if got := c.requestsPerCall(t, 1, errDown); got != 3 {
			t.Errorf("%s: %d requests for one call", name, got)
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
// by itself, which is worth a retry. The links check that the answer carries no signal.
func TestFinalAnswerCarriesNoSignal(t *testing.T) {
	for name, links := range protocols {
		for _, answer := range []error{nil, errNotFound} {
			t.Run(fmt.Sprint(name, "/", answer), func(t *testing.T) {
				var first atomic.Int64
				call := chain{links: links[:3], signal: true, tier: func(ctx context.Context, n int, item string, next service) error {
					if next == nil {
						return errDown
					}
					err := next(ctx, item)
					switch {
					case n == 2:
						return answer
					case first.Add(1) == 1:
						return errDown
					}
					return err
				}}.start(t)
				if err := call(t.Context(), "rare"); !errors.Is(err, answer) || first.Load() != 2 {
					t.Errorf("%d requests: %v", first.Load(), err)
				}
			})
		}
	}
}
