package retry

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/internal/attemptctx"
	"github.com/retryquota/retryquota/internal/body"
	"github.com/retryquota/retryquota/internal/conns"
)

// A sending is the context of one attempt on a smithy-go stack. Through it, sendStep tells
// the attempt what became of its request.
type sending struct {
	context.Context
	cancel context.CancelFunc // set only under AttemptTimeout

	sent       atomic.Bool
	body       io.Closer // the response's, if it has one and cancel is set
	bodyClosed atomic.Bool

	connections *connections
	conn        conns.Attempt
	response    *http.Response
}

type sendingKey struct{}

// attachedKey is the context key of a dependency's call under the AWS SDK's loop.
type attachedKey struct{ *dependency }

func (s *sending) Value(key any) any {
	switch key.(type) {
	case sendingKey:
		return s
	case attachedKey:
		return nil // a credentials client further down may share the retryer, and must not find this call
	}
	return s.Context.Value(key)
}

// send makes one attempt through the rest of the stack. s must be new, with only its Context set.
// limit is the attempt's timeout, or 0 for none.
func (c *Call) send(s *sending, in middleware.FinalizeInput, next middleware.FinalizeHandler, limit time.Duration) (
	out middleware.FinalizeOutput, metadata middleware.Metadata, res result,
) {
	// The attempt does not keep this context, and so ignores retryhttp's stops. The stack's operation
	// is safe to repeat, also where retryhttp sees only a POST.
	s.Context = attemptctx.New(s.Context, c.sent+1)
	if limit > 0 {
		s.Context, s.cancel = c.attempt.startTimer(s.Context, limit)
	}
	s.connections = (*connections)(c.r)
	out, metadata, err := next.HandleFinalize(s, in)

	if limit > 0 && s.timerCutOffBody(limit, err) {
		err = timeoutExpired(limit)
	}
	streaming := s.body != nil && !s.bodyClosed.Load()
	if err == nil && !streaming {
		c.attempt.setTimeout(nil) // the result has been read in full, so the timer cannot have cut it off
	}
	res = c.judge(err)
	s.connections.end(c.ctx, s.conn, s.response, res.class())
	res.local = !s.sent.Load()

	if cameTooLate := err == nil && res.err != nil; cameTooLate {
		_ = s.body.Close() // the caller would get a stream that has been cut off
		out = middleware.FinalizeOutput{}
	}
	callerGetsStream := streaming && res.err == nil // closing it then ends the context
	if limit > 0 && !callerGetsStream {
		s.cancel()
	}
	return out, metadata, res
}

// timerCutOffBody reports whether err is from reading a body that AttemptTimeout has cut off. The SDK
// adds the response's status to such an error, which must not be mistaken for the service's answer.
func (s *sending) timerCutOffBody(limit time.Duration, err error) bool {
	if !errors.Is(context.Cause(s), timeoutExpired(limit)) {
		return false
	}
	return errors.Is(err, context.Canceled) || errors.As(err, new(*smithy.DeserializationError))
}

// sendStep is the last step before the request is sent. It retires connections. Under
// AttemptTimeout, it keeps the attempt's context alive until the response body is closed.
type sendStep struct{}

func (sendStep) ID() string { return sendID }

func (sendStep) HandleDeserialize(ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler) (
	out middleware.DeserializeOutput, metadata middleware.Metadata, err error,
) {
	s, ok := ctx.Value(sendingKey{}).(*sending)
	if !ok {
		return next.HandleDeserialize(ctx, in)
	}
	s.sent.Store(true)
	if req, ok := in.Request.(*smithyhttp.Request); ok && req.URL != nil {
		s.conn = s.connections.begin(req)
		ctx = s.conn.Trace(ctx)
	}
	out, metadata, err = next.HandleDeserialize(ctx, in)
	resp, ok := out.RawResponse.(*smithyhttp.Response)
	if !ok || err != nil {
		return out, metadata, err
	}
	s.response = resp.Response
	if s.cancel != nil && resp.Body != nil {
		resp.Body = body.OnClose(resp.Body, func() {
			s.bodyClosed.Store(true)
			s.cancel()
		})
		s.body = resp.Body
	}
	return out, metadata, err
}
