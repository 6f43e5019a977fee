package retry

import (
	"time"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/internal/hold"
)

// A result is how an attempt ended. The zero value is a success.
type result struct {
	err error
	classify.Facts

	held time.Duration // before the attempt was sent
	took time.Duration // 0 unless it was measured

	cutShort bool // the caller's context ended the attempt, or leaves no time for another
	late     bool // AttemptTimeout or the call's deadline had passed when the attempt ended
	queued   bool // it timed out in the server's queue, so Adaptive limits its retry and the quota need not
	waived   bool // it is a throttle that costs nothing, under Adaptive
	local    bool // no request was sent, as when a cache in a smithy-go stack answers
}

func (res *result) class() Class { return Class(res.Class) }

// refusesRetry reports whether the server said not to retry a failure that is otherwise retried.
func (res *result) refusesRetry() bool { return res.Refused && res.class() != Fatal }

// makeRetryable makes res Transient if it is Fatal.
func (res *result) makeRetryable() {
	if res.class() == Fatal {
		res.Class = classify.Transient
	}
}

// A health is what a result says about the dependency.
type health int

const (
	healthy   health = iota // a first attempt deposits, and a retry is refunded
	unknown                 // a retry is refunded
	unhealthy               // a retry loses its cost
)

func (res *result) health() health {
	switch {
	case res.err == nil, res.Progress, res.waived, res.class() == Conflict:
		return healthy
	case res.class() != Fatal, res.GaveUp:
		return unhealthy
	case res.Answer == classify.BlamesRequest:
		return healthy
	case res.cutShort:
		return unhealthy
	}
	return unknown
}

// wasServed reports whether a healthy dependency has dealt with the request, which is what earns tokens.
func (res *result) wasServed() bool {
	if res.waived || res.local {
		return false
	}
	return res.health() == healthy
}

// retriesFree reports whether a retry after res needs nothing from the quota.
func (res *result) retriesFree() bool { return res.queued || res.health() == healthy }

// verdict is what res by itself shows the gate.
func (res *result) verdict() hold.Verdict {
	switch health := res.health(); {
	case health == unhealthy && res.class() != Fatal:
		return hold.Failed
	case health == unhealthy: // the caller has left, or an inner loop has given up
		return hold.Void
	case res.waived, res.local:
		return hold.Void
	case health == unknown:
		return hold.Unclear
	case res.Progress:
		return hold.Partial
	}
	return hold.Up
}
