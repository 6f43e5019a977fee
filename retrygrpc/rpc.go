package retrygrpc

import (
	"context"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/retryquota/retryquota/retry"
)

const previousAttemptsKey = "grpc-previous-rpc-attempts"

// An rpc is one call, unary or streaming, over all its attempts. It translates between
// grpc-go and a retry.Call, which makes every decision.
type rpc struct {
	client     *client
	ctx        context.Context
	method     string
	opts       []grpc.CallOption // the caller's
	repeatable bool
	oneShot    bool // the caller streams its requests, and they are not kept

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
	if r.oneShot {
		return false
	}
	return r.repeatable || r.client.idempotent(r.method)
}

// replay says whether the request may be sent again after err.
func (r *rpc) replay(rep *report, err error) retry.Replay {
	if r.oneShot {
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

// A report is what grpc-go says about one attempt, through call options. The caller's own
// options of that kind are kept from the attempts, and are served from the last one's report.
type report struct {
	header, trailer metadata.MD
	peer            peer.Peer
	finished        bool // set only for an attempt that fails or ends within the invoker or streamer

	room [4]grpc.CallOption // saves an allocation for the options of a generated client
}

func (rep *report) finish(error) { rep.finished = true }

// unsent reports whether the attempt is known not to have left this process. grpc-go gives a
// peer and trailers, even if empty, to any attempt that got a connection. Their absence is
// proof only if grpc-go finished the attempt: an interceptor may have dropped the options.
func (rep *report) unsent() bool {
	return rep.finished && rep.peer.Addr == nil && rep.trailer == nil
}

// mayHaveHadHeaders reports whether the attempt had a connection, and did not end with what the
// protocol calls Trailers-Only. That is the one answer whose trailers have the content type.
// Asking grpc-go for the headers instead would have it copy those of every success.
func (rep *report) mayHaveHadHeaders() bool {
	return rep.trailer != nil && rep.trailer["content-type"] == nil
}

// attemptOptions returns the call options for an attempt that is to fill in rep.
func (r *rpc) attemptOptions(rep *report, onFinish func(error)) []grpc.CallOption {
	opts := append(rep.room[:0], grpc.Trailer(&rep.trailer), grpc.Peer(&rep.peer), grpc.OnFinish(onFinish))
	for _, opt := range r.opts {
		switch opt.(type) {
		case grpc.HeaderCallOption:
			opts = append(opts, grpc.Header(&rep.header))
		case grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
		default:
			opts = append(opts, opt)
		}
	}
	return opts
}

// copyOut serves the caller's Header, Trailer and Peer options. As in grpc-go, they are left
// alone if the attempt had no connection. rep is nil if there is nothing to report.
func (r *rpc) copyOut(rep *report) {
	if rep == nil || rep.unsent() {
		return
	}
	for _, opt := range r.opts {
		switch opt := opt.(type) {
		case grpc.HeaderCallOption:
			*opt.HeaderAddr = rep.header
		case grpc.TrailerCallOption:
			*opt.TrailerAddr = withoutWait(rep.trailer)
		case grpc.PeerCallOption:
			*opt.PeerAddr = rep.peer
		}
	}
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
