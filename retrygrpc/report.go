package retrygrpc

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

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
	hadConnection := rep.peer.Addr != nil || rep.trailer != nil
	return rep.finished && !hadConnection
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
