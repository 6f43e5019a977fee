package retryhttp

import (
	"context"
	"net/http"
	"net/http/httptrace"
	"sync"
)

// An attemptContext is a context that one attempt has for itself. It must end in time, or its parent
// would keep it in memory. Unless the attempt is discarded, it ends when all of these hold:
//
//   - The retryer has decided on the attempt. To end it sooner would free the slot that a retry keeps.
//   - The response's body is over.
//   - No upload is under way. A server may answer, and go on reading.
type attemptContext struct {
	ctx    context.Context
	cancel context.CancelFunc
	body   tiedBody // the response's, once there is one

	mu           sync.Mutex
	decided      bool
	responseOver bool
	uploading    bool
}

func (a *attemptContext) noteDecided()      { a.set(&a.decided, true) }
func (a *attemptContext) noteResponseOver() { a.set(&a.responseOver, true) }

// followUpload returns a context through which a learns whether a body is being sent.
func (a *attemptContext) followUpload(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn:      func(httptrace.GotConnInfo) { a.set(&a.uploading, true) },
		WroteRequest: func(httptrace.WroteRequestInfo) { a.set(&a.uploading, false) },
	})
}

// set changes one of a's flags, and ends the context if nothing needs it any more.
func (a *attemptContext) set(flag *bool, value bool) {
	a.mu.Lock()
	*flag = value
	inUse := !a.responseOver || a.uploading
	mayEnd := a.decided && !inUse
	a.mu.Unlock()
	if mayEnd {
		a.cancel()
	}
}

// tieTo makes resp, the answer to req, tell a when its body is over.
func (a *attemptContext) tieTo(req *http.Request, resp *http.Response) {
	// The body of a 101 is the connection, which is the caller's now.
	if resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		a.noteResponseOver()
		return
	}
	a.body.start(a, resp.Body, declaredLength(req, resp))
	resp.Body = &a.body
}
