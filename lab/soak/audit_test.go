package soak

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

const startingTokens = 500

// timeless gives a quota no trickle and a window longer than the run, so that it drops nothing.
func timeless(o *ratelimit.ElasticOptions) {
	o.Tokens, o.Window, o.Trickle, o.MaxWait = startingTokens, 1000*time.Hour, 0, 20*time.Millisecond
}

// An audit stands between a retryer and its quota, and checks both. Each call must keep just
// the tokens that its events say it has lost, and the quota must hold all the others.
type audit struct {
	name     string
	quota    retry.RateLimiter
	adaptive bool // with MaxInFlight too
	retires  bool // the client retires connections
	r        *retry.Standard

	granted, deposited, kept atomic.Int64

	calls, firstSuccesses, retries, held, paced, narrowed, retired atomic.Int64
}

// An account is one call's part of an audit.
type account struct {
	kept int64 // taken from the quota, and not given back

	stake               int64 // the cost of the retry that the latest event announced
	leastLost, mostLost int64
	events              []retry.Event
}

type accountKey struct{}

func accountOf(ctx context.Context) *account { return ctx.Value(accountKey{}).(*account) }

func (a *audit) GetToken(ctx context.Context, cost uint) (func() error, error) {
	release, err := a.quota.GetToken(ctx, cost)
	if err != nil {
		return nil, err
	}
	acc := accountOf(ctx)
	acc.kept += int64(cost)
	return func() error {
		acc.kept -= int64(cost)
		return release()
	}, nil
}

func (a *audit) AddTokens(n uint) error {
	a.deposited.Add(int64(n))
	return a.quota.AddTokens(n)
}

// topUp adds tokens that no call has earned. The faults would otherwise keep the quota empty, and
// next to no retry would be held.
func (a *audit) topUp(n uint) {
	a.granted.Add(int64(n))
	_ = a.quota.AddTokens(n)
}

func (a *audit) retryer() *retry.Standard {
	a.r = retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.Adaptive, o.Observe = a, a.adaptive, a.observe
		o.AttemptTimeout, o.BaseDelay, o.ThrottleBaseDelay = 100*time.Millisecond, 10*time.Millisecond, 20*time.Millisecond
		o.MaxHold = phaseTime / 2 // so that some holds run out
		if a.adaptive {
			o.MaxInFlight = slots
		}
	})
	return a.r
}

func (a *audit) observe(ctx context.Context, e retry.Event) {
	if e.Outcome == retry.Retired {
		a.retired.Add(1)
		return
	}
	acc := accountOf(ctx)
	acc.events = append(acc.events, e)
	lost, unsure := a.losesStake(e)
	acc.leastLost += acc.stake * oneIf(lost)
	acc.mostLost += acc.stake * oneIf(lost || unsure)
	acc.stake = int64(e.Cost) * oneIf(e.Outcome == retry.Retrying)

	a.firstSuccesses.Add(oneIf(e.Outcome == retry.Succeeded && e.Attempt == 1))
	a.retries.Add(oneIf(e.Outcome == retry.Retrying))
	a.held.Add(oneIf(e.Held > 0))
	a.paced.Add(oneIf(e.Rate > 0))
	a.narrowed.Add(oneIf(a.adaptive && e.Limit < slots))
}

// losesStake says whether the retry that e reports on has lost its cost, unless e leaves that open.
func (a *audit) losesStake(e retry.Event) (lost, unsure bool) {
	contextEnded := e.Reason == retry.Canceled || e.Reason == retry.Deadline
	switch {
	case e.Outcome == retry.Succeeded, e.Outcome == retry.Failed, e.Unsent:
		return false, false
	case a.adaptive && e.Class == retry.Throttle:
		return false, contextEnded
	}
	return true, false
}

// run makes one call, and checks its account.
func (a *audit) run(ctx context.Context, t *testing.T, call func(context.Context)) {
	acc := new(account)
	call(context.WithValue(ctx, accountKey{}, acc))
	if acc.stake != 0 {
		t.Errorf("%s: a call ended without an event about its last retry: %+v", a.name, acc.events)
	}
	if acc.kept < acc.leastLost || acc.kept > acc.mostLost {
		t.Errorf("%s: a call kept %d tokens, want %d to %d, after the events %+v", a.name, acc.kept, acc.leastLost, acc.mostLost, acc.events)
	}
	a.kept.Add(acc.kept)
	a.calls.Add(1)
}

// finish checks the totals, once all calls have ended.
func (a *audit) finish(t *testing.T) {
	var refusal ratelimit.QuotaExceededError
	_, err := a.quota.GetToken(t.Context(), 1<<31)
	if want := startingTokens + a.granted.Load() + a.deposited.Load() - a.kept.Load(); !errors.As(err, &refusal) || int64(refusal.Available) != want {
		t.Errorf("%s: want %d tokens, got %v", a.name, want, err)
	}
	if n := a.deposited.Load(); n < a.firstSuccesses.Load() || n > a.calls.Load() {
		t.Errorf("%s: %d deposits, want one for each first success and at most one for each call", a.name, n)
	}
	t.Log(a, "and", refusal.Available, "tokens left")
	if a.adaptive {
		wantSlotsFree(t, a.name, a.r)
	}
	if a.unexercised() {
		t.Errorf("%s was not exercised", a.name)
	}
}

// unexercised reports whether something that the audit is there to check has yet to happen.
func (a *audit) unexercised() bool {
	return a.firstSuccesses.Load() == 0 || a.retries.Load() == 0 || a.held.Load() == 0 ||
		a.adaptive != (a.paced.Load() > 0) || a.retires != (a.retired.Load() > 0)
}

func (a *audit) String() string {
	return fmt.Sprintf("%s: %d calls, %d first successes, %d retries, %d held, %d paced and %d narrowed events, %d connections retired",
		a.name, a.calls.Load(), a.firstSuccesses.Load(), a.retries.Load(), a.held.Load(), a.paced.Load(), a.narrowed.Load(), a.retired.Load())
}

func oneIf(b bool) int64 {
	if b {
		return 1
	}
	return 0
}
