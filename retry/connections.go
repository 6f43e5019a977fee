package retry

import (
	"context"
	"net/http"

	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/internal/conns"
)

func init() {
	conns.Register(func(r any) conns.Retryer { return (*connections)(r.(*Standard)) })
}

// connections is a Standard with the methods of a conns.Retryer.
type connections Standard

func (c *connections) Tracker() *conns.Tracker {
	if c.opts.KeepConnections {
		return nil
	}
	return &c.conns
}

func (c *connections) IsTransient(err error) bool {
	res := c.opts.examine(err)
	return res.class() == Transient
}

func (c *connections) Retired(ctx context.Context) { (*Standard)(c).observeRetirement(ctx) }

// begin starts an attempt on a smithy-go stack. req is that attempt's own copy, and may be given Close.
func (c *connections) begin(req *smithyhttp.Request) conns.Attempt {
	var size int64
	if req.GetStream() != nil {
		size = req.ContentLength
	}
	attempt := c.Tracker().Begin(req.Request, size, replayOf(req) == ReplaySafe, nil)
	req.Close = req.Close || attempt.CarriesClose
	return attempt
}

// end records how an attempt from begin ended. resp is nil if it got no response.
func (c *connections) end(ctx context.Context, attempt conns.Attempt, resp *http.Response, class Class) {
	if attempt.HasRetired() {
		c.Retired(ctx)
	}
	// HTTP/2 is left alone. A connection that is closing may turn other requests
	// away, and the SDK's bodies would not survive that.
	if resp != nil && resp.ProtoMajor == 1 {
		attempt.Answered(resp, class == Transient)
	}
}
