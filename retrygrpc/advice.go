package retrygrpc

import (
	"errors"
	"io"
	"maps"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
)

// pushbackKey is the trailer of gRPC's proposal A6: the milliseconds to wait before a retry.
const pushbackKey = "grpc-retry-pushback-ms"

// Classify sorts the errors of gRPC calls, for a retryer that is used with [retry.Do]:
//
//   - [retry.Throttle]: ResourceExhausted that names a wait.
//   - [retry.Conflict]: Aborted, which asks the caller to start its transaction again.
//   - [retry.Transient]: Unavailable, any other code that names a wait, and grpc-go's own errors
//     for a stream that was reset or ended without a status.
//   - [retry.Fatal]: the rest, whatever their text says.
//
// Errors without a gRPC status, marked ones, and those of a loop that has given up get
// [retry.Classify]'s answer. A class cannot carry the server's wait: the interceptors
// wait at least that long, and Do backs off as usual. Nor does Do see trailers.
//
// Use a connection without the interceptors, since a call at which they have stopped is not retried
// again. When Do gives up, status.Code is the last attempt's, and the status's message is the whole
// error's text.
func Classify(err error) retry.Class {
	if !goesByStatus(err) {
		return retry.Classify(err)
	}
	advice := adviceOf(err)
	if advice.code == codes.Aborted {
		// The interceptors do not retry it, since they could repeat only one call of the transaction.
		return retry.Conflict
	}
	return advice.class()
}

// goesByStatus reports whether err has a status, and does not say itself whether it is retryable.
func goesByStatus(err error) bool {
	var classed interface{ RetryableError() bool }
	return statusIn(err) != nil && !errors.As(err, &classed)
}

// advice is what a failure's status and trailers say about a retry.
type advice struct {
	code       codes.Code
	wait       time.Duration
	hasWait    bool
	pushedBack bool // the wait is from the trailer, and not from a RetryInfo
	cutOff     bool // the stream ended without the server's status
}

func adviceOf(err error) advice {
	st := status.Convert(err)
	var p *pushbackError
	if errors.As(err, &p) && !p.refused {
		return advice{code: st.Code(), wait: p.wait, hasWait: true, pushedBack: true}
	}
	wait, ok := retryInfoWait(st)
	return advice{code: st.Code(), wait: wait, hasWait: ok, cutOff: isCutOff(st)}
}

// isCutOff reports whether st is what grpc-go makes up for a stream that is reset or ends too
// soon, as when a proxy loses its server. Only the text tells that from a server's own status.
func isCutOff(st *status.Status) bool {
	if st.Code() != codes.Internal && st.Code() != codes.Canceled {
		return false
	}
	text := st.Message()
	return strings.HasPrefix(text, "stream terminated by RST_STREAM") ||
		text == "server closed the stream without sending trailers" ||
		text == io.ErrUnexpectedEOF.Error() // within a message
}

func retryInfoWait(st *status.Status) (time.Duration, bool) {
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return max(info.GetRetryDelay().AsDuration(), 0), true
		}
	}
	return 0, false
}

func (a advice) class() retry.Class {
	switch {
	case a.hasWait && a.code == codes.ResourceExhausted:
		return retry.Throttle
	case a.hasWait, a.cutOff, a.code == codes.Unavailable:
		return retry.Transient
	}
	return retry.Fatal
}

// A pushbackError is an error that came with the pushback trailer.
type pushbackError struct {
	statusError
	wait    time.Duration
	refused bool
}

func (e *pushbackError) RetryAfter() time.Duration { return e.wait }
func (e *pushbackError) RetryRefused() bool        { return e.refused }

// withPushback adds to err the pushback in trailer, if there is one.
func withPushback(err error, trailer metadata.MD) error {
	if len(trailer[pushbackKey]) == 0 {
		return err
	}
	wait, ok := pushbackWait(trailer)
	return &pushbackError{statusError: statusError{err}, wait: wait, refused: !ok}
}

// pushbackWait returns the wait in trailer. A6 allows one 32-bit number, and takes a
// negative one or anything else for a refusal.
func pushbackWait(trailer metadata.MD) (time.Duration, bool) {
	values := trailer[pushbackKey]
	if len(values) != 1 {
		return 0, false
	}
	ms, err := strconv.ParseInt(values[0], 10, 32)
	if err != nil || ms < 0 {
		return 0, false
	}
	return time.Duration(ms) * time.Millisecond, true
}

// withoutWait returns trailer without a pushback that invites a retry. A handler that
// passed that on after doing some work would have its caller repeat the work.
func withoutWait(trailer metadata.MD) metadata.MD {
	if _, ok := pushbackWait(trailer); ok {
		trailer = maps.Clone(trailer)
		delete(trailer, pushbackKey)
	}
	return trailer
}
