package classify

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/aws/smithy-go"
)

// The real libraries' errors are in lab/clients. These are the shapes that none of them has.

type text struct{}

func (text) Error() string { return "failed" }

type (
	byMethod struct {
		text
		status int
	}
	byAWSMethod byMethod
	byField     struct {
		text
		StatusCode int
	}
	byResponse struct {
		text
		Resp *http.Response
	}
	byEmbedded struct{ *byField }
	exitCode   struct {
		text
		Code, ExitCode int
	}
	unexported struct {
		text
		statusCode int
		response   *http.Response
	}
	wrongTypes struct {
		text
		StatusCode, Header, Response, Rate string
		Code, ErrStatus, RetryAfter        int
	}
	wrongMethods struct{ text }
	selfEmbedded struct {
		*selfEmbedded
		text
	}
	cycle  struct{ next []error }
	panics struct{ next error }
)

func (e byMethod) StatusCode() int        { return e.status }
func (e byAWSMethod) HTTPStatusCode() int { return e.status }

func (wrongMethods) StatusCode() string { return "503" }
func (wrongMethods) GRPCStatus(int)     {}
func (wrongMethods) Code() uint32       { return 14 }

func (c *cycle) Error() string   { return c.next[0].Error() }
func (c *cycle) Unwrap() []error { return c.next }

func (p *panics) Error() string { return p.next.Error() }
func (p *panics) Unwrap() error { return p.next }

func withResponse(status int, header ...string) byResponse {
	resp := &http.Response{StatusCode: status, Header: http.Header{}}
	for i := 0; i < len(header); i += 2 {
		resp.Header.Set(header[i], header[i+1])
	}
	return byResponse{Resp: resp}
}

func TestShapes(t *testing.T) {
	loop := &cycle{}
	loop.next = []error{loop, Progress(loop)}
	plainLoop := &cycle{}
	plainLoop.next = []error{plainLoop, plainLoop}
	self := &selfEmbedded{}
	self.selfEmbedded = self
	inRequest := func(err error) error { return &url.Error{Op: "Get", Err: err} }

	for _, tt := range []struct {
		reason string
		err    error
		want   Facts
	}{
		{"a method", byMethod{status: 503}, Facts{Status: 503, Class: Transient, Answer: BlamesServer, Headerless: true}},
		{"a field, wrapped", fmt.Errorf("a: %w", &byField{StatusCode: 429}), Facts{Status: 429, Class: Throttle, Rejected: true, Answer: BlamesServer, Headerless: true}},
		{"a promoted field", byEmbedded{&byField{StatusCode: 404}}, Facts{Status: 404, Answer: BlamesRequest, Headerless: true}},
		{"a wait", withResponse(503, "Retry-After", "7"), Facts{Status: 503, Class: Transient, Hint: 7 * time.Second, Answer: BlamesServer}},
		{"the longer of two waits", errors.Join(withResponse(503, "Retry-After", "1"), withResponse(503, "Retry-After", "7")),
			Facts{Status: 503, Class: Transient, Hint: 7 * time.Second, Answer: BlamesServer}},
		{"a wait beneath After", After(withResponse(503, "Retry-After", "7"), time.Second),
			Facts{Status: 503, Class: Transient, Hint: time.Second, Marked: true, Answer: BlamesServer}},
		{"a 403 with a wait", withResponse(403, "Retry-After", "7"), Facts{Status: 403, Class: Throttle, Hint: 7 * time.Second, Rejected: true, Answer: BlamesRequest}},
		{"told to retry", withResponse(409, "X-Should-Retry", "true"), Facts{Status: 409, Class: Transient, Answer: BlamesRequest}},
		{"told not to", withResponse(503, "X-Should-Retry", "false"), Facts{Status: 503, GaveUp: true, Answer: BlamesServer}},
		{"a 400 is no give-up", withResponse(400, "X-Should-Retry", "false"), Facts{Status: 400, Answer: BlamesRequest}},
		{"a token endpoint's 429 is not the dependency's", inRequest(withResponse(429)), Facts{Class: Transient, Headerless: true}},
		{"nor is its 400", inRequest(withResponse(400)), Facts{Headerless: true}},

		{"a success is no answer", withResponse(200), Facts{}},
		{"a number that is no status", byField{StatusCode: 5030}, Facts{}},
		{"an exit code", exitCode{Code: 503, ExitCode: 503}, Facts{}},
		{"unexported fields", unexported{statusCode: 503, response: withResponse(503).Resp}, Facts{}},
		{"fields of the wrong type", wrongTypes{StatusCode: "503", Code: 503, ErrStatus: 503}, Facts{}},
		{"methods of the wrong type", wrongMethods{}, Facts{}},
		{"a nil response", byResponse{}, Facts{}},
		{"a nil pointer", (*byField)(nil), Facts{}},
		{"a nil pointer with a method", (*byMethod)(nil), Facts{}},
		{"a nil pointer that is embedded", byEmbedded{}, Facts{}},
		{"a nil pointer of package net", inRequest((*net.OpError)(nil)), Facts{}},
		{"a nil *url.Error", (*url.Error)(nil), Facts{}},
		{"a nil *net.DNSError", (*net.DNSError)(nil), Facts{}},
		{"a nil pointer of the AWS SDK's", (*smithy.GenericAPIError)(nil), Facts{}},
		{"a wrapper that is a nil pointer", (*smithy.OperationError)(nil), Facts{}},
		{"a fault beside a nil pointer", errors.Join((*panics)(nil), byMethod{status: 503}), Facts{Status: 503, Class: Transient, Answer: BlamesServer, Headerless: true}},
		{"a text that panics", &panics{}, Facts{}},
		{"a mark on a nil pointer", Mark((*panics)(nil), Transient), Facts{Class: Transient, Marked: true}},
		{"a struct that embeds itself", self, Facts{}},
		{"a cycle", plainLoop, Facts{}},
		{"a cycle through a wrapper of ours", loop, Facts{}},
	} {
		if got := Examine(tt.err, nil); got != tt.want {
			t.Errorf("%s: got %+v, want %+v", tt.reason, got, tt.want)
		}
		if got := Of(tt.err); got != tt.want.Class {
			t.Errorf("%s: Of returned %v, want %v", tt.reason, got, tt.want.Class)
		}
		if IsTimeout(tt.err) {
			t.Errorf("%s: taken for a timeout", tt.reason)
		}
	}
}

func TestEveryShapeHasTheSameStatuses(t *testing.T) {
	var ours, sdks []int
	for status := range 1000 {
		want := OfStatus(status)
		for _, err := range []error{byMethod{status: status}, byAWSMethod{status: status}, byField{StatusCode: status}, withResponse(status)} {
			if got := Of(err); got != want {
				t.Errorf("%d in a %T is %v, want %v", status, err, got, want)
			}
		}
		if want != Fatal {
			ours = append(ours, status)
		}
		if Of(errors.Join(byAWSMethod{status: status}, &smithy.GenericAPIError{})) != Fatal {
			sdks = append(sdks, status)
		}
	}
	if got := fmt.Sprint(ours, sdks); got != "[408 429 500 502 503 504 520 521 522 523 524 529] [429 500 502 503 504]" {
		t.Errorf("retried, and retried with an APIError: %s", got)
	}
}

func TestAFieldIsReadWithoutAllocating(t *testing.T) {
	for _, err := range []error{&byField{StatusCode: 503}, withResponse(503, "Retry-After", "7"), byField{StatusCode: 404}} {
		if n := testing.AllocsPerRun(10, func() { Of(err) }); n > 0 {
			t.Errorf("%T: %v allocations", err, n)
		}
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestTheNoteOfAStopStaysInTheProcess(t *testing.T) {
	shared := http.Header{"Upstream": {"yes"}}
	for _, http2 := range []bool{false, true} {
		proxy := httptest.NewUnstartedServer(&httputil.ReverseProxy{
			Rewrite: func(*httputil.ProxyRequest) {},
			Transport: roundTripFunc(func(*http.Request) (*http.Response, error) {
				resp := &http.Response{StatusCode: http.StatusServiceUnavailable, Header: shared, Body: http.NoBody}
				if NoteStop(resp); Of(byResponse{Resp: resp}) != Fatal {
					t.Error("the note was not read")
				}
				return resp, nil
			}),
		})
		proxy.EnableHTTP2 = http2
		proxy.StartTLS()
		resp, err := proxy.Client().Get(proxy.URL)
		if err != nil {
			t.Fatal(err)
		}
		_ = resp.Body.Close()
		proxy.Close()
		if resp.Header.Get("Upstream") == "" || strings.Contains(fmt.Sprint(resp.Header, shared), "Retryquota") {
			t.Errorf("%s: got %v, from %v", resp.Proto, resp.Header, shared)
		}
	}
}

func TestSQLStates(t *testing.T) {
	for state, want := range map[string]verdict{
		"40001": conflict, "08006": transientFault, "57P01": transientFault, "23505": badRequest, "P0001": badRequest, "4": badRequest,
		"40003": serverFault, "53100": serverFault, "XX000": serverFault, "57014": contextEnded,
	} {
		if got := ofSQLState(state); got != want {
			t.Errorf("%s: got %+v, want %+v", state, got, want)
		}
	}
}
