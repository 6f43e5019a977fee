package window

import (
	"context"
	"errors"
	"time"

	"github.com/retryquota/retryquota/budget"
	"github.com/retryquota/retryquota/internal/pause"
	"github.com/retryquota/retryquota/internal/saturate"
	"github.com/retryquota/retryquota/internal/toolate"
	"github.com/retryquota/retryquota/storeguard"
)

// Wait takes cost from key's window when there is room. This Limiter's waiters for a key
// are served in order of arrival, though Allow does not queue behind them.
//
// As soon as it knows that the wait is longer than MaxWait, it fails with a
// [budget.ExhaustedError]. If the wait would pass ctx's deadline, that error also
// matches context.DeadlineExceeded. Package retry retries neither. The other errors are
// those of Allow.
//
// While the store fails, the length of the wait is only a guess, since the store may come back
// with room. Wait then asks again about once a second, for as long as MaxWait and ctx allow.
func (l *Limiter) Wait(ctx context.Context, key string, cost uint) error {
	var refusal Decision
	if !l.mustQueue(ctx, key, cost) {
		d, err := l.Allow(ctx, key, cost)
		if d.Allowed || err != nil {
			return notRetried(err, nil)
		}
		refusal = d
	}
	p := l.lines.join(key, cost, refusal)
	defer p.leave()
	return l.await(ctx, p)
}

// mustQueue reports whether a call joins the line behind others, without asking the store first.
func (l *Limiter) mustQueue(ctx context.Context, key string, cost uint) bool {
	if cost == 0 || cost > l.rule.Limit { // it takes no room, or can never have any
		return false
	}
	return ctx.Err() == nil && l.lines.has(key)
}

// await returns when p has been admitted, or its caller has to give up.
func (l *Limiter) await(ctx context.Context, p *place) error {
	began := time.Now()
	for {
		v := p.look()
		timeLeft := max(l.opts.MaxWait, 0) - time.Since(began)
		exhausted := budget.ExhaustedError{RetryAfter: max(v.untilRoom, 1)}
		if v.degraded {
			v.untilRoom = min(v.untilRoom, untilRecheck(ctx, timeLeft))
		}
		switch {
		case v.admitted:
			return nil
		case ctx.Err() != nil:
			return notRetried(ctx.Err(), exhausted)
		case v.refused && v.untilRoom > timeLeft:
			return exhausted
		case !v.first && timeLeft <= 0: // the first waiter still asks once
			return exhausted
		case pause.Outlasts(ctx, v.untilRoom):
			return toolate.Error(exhausted)
		case !v.first:
			pause.Until(ctx, p.waiter.Woken(), timeLeft) // it is woken when it is admitted, or becomes the first
			continue
		}
		if v.refused {
			_ = pause.For(ctx, l.pauseFor(ctx, v.untilRoom, timeLeft)) // ask returns ctx's error
		}
		if err := l.ask(ctx, p); err != nil {
			return notRetried(err, exhausted)
		}
	}
}

// ask asks the store on behalf of p, which is the first waiter, and of those behind it who are likely to fit.
func (l *Limiter) ask(ctx context.Context, p *place) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	group, cost := p.gather(l.rule.Limit)
	ask := func(ctx context.Context) error {
		d, err := l.Allow(ctx, p.key, cost)
		if err == nil {
			p.settle(group, d)
		}
		return err
	}
	if len(group) == 1 {
		return ask(ctx)
	}
	// The round trip goes on if this caller leaves, or the others' room would be wasted.
	var err error
	done := make(chan struct{})
	go func() { err = ask(context.WithoutCancel(ctx)); close(done) }()
	select {
	case <-done:
		return err
	case <-ctx.Done():
		p.unfinishedAsk = done
		return ctx.Err()
	}
}

// untilRecheck returns how long a waiter trusts the fallback's refusal before it asks again. That
// is usually until the store is next tried. A waiter who cannot wait that long asks more often.
func untilRecheck(ctx context.Context, timeLeft time.Duration) time.Duration {
	if timeLeft < 2*storeguard.ProbeInterval || pause.Outlasts(ctx, 2*storeguard.ProbeInterval) {
		return storeguard.ProbeInterval / 10
	}
	return storeguard.ProbeInterval
}

// pauseFor returns how long the first waiter sleeps after a refusal. Polling less often
// must not cost the call, so the pause stays within MaxWait and the deadline.
func (l *Limiter) pauseFor(ctx context.Context, untilRoom, timeLeft time.Duration) time.Duration {
	wait := min(timeLeft, saturate.AddDuration(max(untilRoom, l.opts.PollInterval), pause.Jitter(l.opts.MaxJitter)))
	if pause.Outlasts(ctx, wait) {
		return untilRoom
	}
	return wait
}

// notRetried turns the error of a deadline into one that a retryer leaves alone.
func notRetried(err, refusal error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return toolate.Error(refusal)
	}
	return err
}
