package retrygrpc

import (
	"context"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retryquota/retryquota/retry"
)

const previousAttemptsKey = "grpc-previous-rpc-attempts"

// An rpc is one call, unary or streaming, over all its attempts. It translates between
// grpc-go and a retry.Call, which makes every decision.
type rpc struct {
	client          *client
	ctx             context.Context
	method          string
	opts            []grpc.CallOption // the caller's
	repeatable      bool
	requestsNotKept bool // the caller streams its requests, so they cannot be sent again

	// mayBeCutOff is set for a stream under AttemptTimeout. The retryer takes even its success for a
	// timeout if that comes late, since the timer has then ended the stream.
	mayBeCutOff bool

	call    retry.Call
	decided int   // attempts that have been decided on
	err     error // for the caller, once wait or decide has returned false
}

func (r *rpc) begin(ctx context.Context, c *client, method string, isStream bool, opts []grpc.CallOption) {
	r.client, r.ctx, r.method, r.opts = c, ctx, method, opts
	retryer := c.retryer
	for _, opt := range opts {
		switch opt := opt.(type) {
		case repeatableOption:
			r.repeatable = true
		case retryerOption:
			retryer = retryer.With(opt.optFns...)
		}
	}
	r.mayBeCutOff = isStream && retryer.AttemptTimeout() > 0
	r.call = retryer.Begin(ctx)
}

// wait reports whether the coming attempt is to be made, once it is due.
func (r *rpc) wait() bool {
	if err := r.call.Wait(); err != nil {
		r.err = forCaller(r.ctx, err)
		return false
	}
	return true
}

// decide settles an attempt that ran under attemptCtx, and reports whether another is to follow.
func (r *rpc) decide(attemptCtx context.Context, rep *report, err error) bool {
	r.decided++
	replay := retry.ReplayNever
	switch {
	case err != nil:
		err = withPushback(err, rep.trailer)
		replay = r.replay(rep, err)
		err = forRetryer(attemptCtx, err, rep.trailer)
	case r.mayBeCutOff && r.safeToRepeat():
		replay = retry.ReplaySafe
	}
	again, final := r.call.Decide(err, replay)
	if final != nil {
		r.err = forCaller(r.ctx, final)
	}
	return again
}

// safeToRepeat reports whether the request may be sent again even if the server has acted on it.
func (r *rpc) safeToRepeat() bool {
	if r.requestsNotKept {
		return false
	}
	return r.repeatable || r.client.idempotent(r.method)
}

// replay says whether the request may be sent again after err.
func (r *rpc) replay(rep *report, err error) retry.Replay {
	if r.requestsNotKept {
		return retry.ReplayNever
	}
	if rep.unsent() || r.safeToRepeat() {
		return retry.ReplaySafe
	}
	if rep.mayHaveHadHeaders() {
		return retry.ReplayNever // they commit a call, as in gRPC's proposal A6
	}
	if advice := adviceOf(err); advice.hasWait && !advice.pushedBack {
		// The handler may have done its work, and then returned another service's RetryInfo.
		return retry.ReplayNever
	}
	return retry.ReplayIfRejected
}

// numbered adds to a retry's context how many attempts came before it.
func (r *rpc) numbered(ctx context.Context) context.Context {
	if r.decided == 0 {
		return ctx
	}
	md, ok := metadata.FromOutgoingContext(ctx) // a copy
	if !ok {
		md = metadata.MD{}
	}
	md.Set(previousAttemptsKey, strconv.Itoa(r.decided))
	return metadata.NewOutgoingContext(ctx, md)
}

// notify tells the caller's OnFinish options, and any server interceptor above, how the call ended.
func (r *rpc) notify(err error) {
	if err != nil {
		noteWait(r.ctx, err)
	}
	for _, opt := range r.opts {
		if opt, ok := opt.(grpc.OnFinishCallOption); ok {
			opt.OnFinish(err)
		}
	}
}
