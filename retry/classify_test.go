package retry_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"net"
	"net/url"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/retry"
)

type modeled struct{ smithy.GenericAPIError }

// hiding shows its error only through As, as some multi-error packages do.
type hiding struct{ err error }

func (hiding) Error() string        { return "several errors" }
func (h hiding) As(target any) bool { return errors.As(h.err, target) }

var errReset = errors.New(`cannot parse "connection reset"`)

type quotingSQLError struct{}

func (quotingSQLError) Error() string    { return errReset.Error() }
func (quotingSQLError) SQLState() string { return "22P02" }

// A quotingGRPCError has the methods of a gRPC error, its status and its code.
type quotingGRPCError string

func (quotingGRPCError) Error() string                   { return errReset.Error() }
func (e quotingGRPCError) GRPCStatus() *quotingGRPCError { return &e }
func (e quotingGRPCError) Code() fmt.Stringer            { return e }
func (e quotingGRPCError) String() string                { return string(e) }

func systemError(network, op string, number syscall.Errno) error {
	return &net.OpError{Op: op, Net: network, Err: os.NewSyscallError(op, number)}
}

// The tests in lab/sdk compare Classify with the SDK's own on random trees, and those in
// retryhttp try it on the faults of real servers and proxies.
func TestClassify(t *testing.T) {
	inURL := func(err error) error { return &url.Error{Op: "Get", URL: "http://a", Err: err} }
	sent := func(err error) error { return &smithyhttp.RequestSendError{Err: inURL(err)} }
	for _, tt := range []struct {
		reason string
		err    error
		want   retry.Class
	}{
		{"nil", nil, retry.Fatal},
		{"an unknown error", errFatal, retry.Fatal},
		{"a wrapped 503", fmt.Errorf("a: %w", errBusy), retry.Transient},
		{"501 will not pass", status(501), retry.Fatal},
		{"an unmodeled 429", errThrottle, retry.Throttle},
		{"a modeled 429 goes by its code", errors.Join(errThrottle, &modeled{}), retry.Fatal},
		{"a throttle code beats a 503", errors.Join(errBusy, &smithy.GenericAPIError{Code: "SlowDown"}), retry.Throttle},
		{"behind an As method", hiding{errBusy}, retry.Transient},
		{"a failed dial", inURL(&net.OpError{Op: "dial", Err: errFatal}), retry.Transient},
		{"a timeout", context.DeadlineExceeded, retry.Transient},
		{"a cancellation", &smithy.CanceledError{Err: context.DeadlineExceeded}, retry.Fatal},
		{"a name that does not exist", sent(&net.DNSError{IsNotFound: true}), retry.Fatal},
		{"a bad certificate", sent(&tls.CertificateVerificationError{Err: errFatal}), retry.Fatal},
		{"an unknown authority", sent(x509.UnknownAuthorityError{}), retry.Fatal},
		{"an EOF from HTTP", inURL(fmt.Errorf("reading: %w", io.ErrUnexpectedEOF)), retry.Transient},
		{"any other EOF", errors.Join(inURL(errFatal), io.EOF), retry.Fatal},
		{"a bare EOF", io.EOF, retry.Fatal},
		{"a body that is cut off", fmt.Errorf("decoding: %w", io.ErrUnexpectedEOF), retry.Transient},
		{"a bad SQL connection", fmt.Errorf("query: %w", driver.ErrBadConn), retry.Transient},
		{"a reset on Windows", systemError("tcp", "read", 10054), retry.Transient},
		{"a network name that Windows deleted", systemError("tcp", "write", 64), retry.Transient},
		{"a reset on Windows, flattened, in German", errors.New("read tcp a->b: wsarecv: Eine vorhandene Verbindung"), retry.Transient},
		{"a datagram that is too long", systemError("udp", "write", syscall.EMSGSIZE), retry.Fatal},
		{"a port that is taken", systemError("tcp", "listen", syscall.EADDRINUSE), retry.Fatal},
		{"a broken pipe that is no connection", &fs.PathError{Op: "write", Path: "/dev/stdout", Err: syscall.EPIPE}, retry.Fatal},
		{"a flattened name that does not exist", errors.New("dial tcp: lookup a: no such host"), retry.Fatal},
		{"a canceled request", inURL(context.Canceled), retry.Fatal},
		{"a status's text outside a request", errors.New("Bad Gateway"), retry.Fatal},
		{"a plain error's text", errReset, retry.Transient},
		{"a 400's text", errors.Join(status(400), errReset), retry.Fatal},
		{"a SQLSTATE's text", quotingSQLError{}, retry.Fatal},
		{"the text of a gRPC code that blames the request", quotingGRPCError("InvalidArgument"), retry.Fatal},
		{"the text of another gRPC code", quotingGRPCError("Unavailable"), retry.Transient},
		{"a 400 whose connection broke", errors.Join(status(400), systemError("tcp", "read", syscall.ECONNRESET)), retry.Transient},
		{"a quota's refusal", errors.Join(errBusy, retryquota.QuotaExceededError{}), retry.Fatal},
		{"a mark", retry.Mark(errFatal, retry.Throttle), retry.Throttle},
		{"the outermost mark", retry.Mark(retry.Mark(errBusy, retry.Transient), retry.Fatal), retry.Fatal},
		{"a mark of no known class", retry.Mark(errBusy, 7), retry.Fatal},
		{"a mark outside a stop", retry.Mark(&retry.Error{}, retry.Transient), retry.Transient},
		{"a stop beside a mark", errors.Join(retry.Mark(errBusy, retry.Transient), &retry.Error{}), retry.Fatal},
		{"a hint keeps the class", retry.After(errBusy, time.Second), retry.Transient},
		{"a hint makes Fatal a Throttle", retry.After(errFatal, time.Second), retry.Throttle},
	} {
		if got := retry.Classify(tt.err); got != tt.want {
			t.Errorf("%s: got %v, want %v", tt.reason, got, tt.want)
		}
	}
	if retry.Mark(nil, retry.Transient) != nil || retry.After(nil, time.Second) != nil {
		t.Error("nil did not stay nil")
	}
}

func TestBrokenPipe(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = listener.Close()
	// The first write that fails reports the reset, and the next a broken pipe.
	for failed := 0; failed < 2; {
		if _, err := conn.Write([]byte("a")); err != nil {
			failed++
			if retry.Classify(err) != retry.Transient || retry.Classify(errors.New(err.Error())) != retry.Transient {
				t.Errorf("%v is not Transient, or not by its text", err)
			}
		}
	}
}

func TestClassifyDoesNotAllocate(t *testing.T) {
	for _, err := range []error{
		errFatal, errReset, fmt.Errorf("a: %w", errBusy), io.ErrUnexpectedEOF, context.DeadlineExceeded, status(404),
		&url.Error{Err: io.EOF}, &url.Error{Err: systemError("tcp", "dial", syscall.ECONNREFUSED)},
		&smithyhttp.RequestSendError{Err: &net.OpError{Op: "remote error", Err: tls.AlertError(42)}},
	} {
		if n := testing.AllocsPerRun(10, func() { retry.Classify(err) }); n > 0 {
			t.Errorf("%v: %v allocations", err, n)
		}
	}
}

func TestMarksComeBeforeTheUsersClassify(t *testing.T) {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		fallback := o.Classify
		o.Classify = func(err error) retry.Class {
			if errors.Is(err, errFatal) {
				return retry.Transient
			}
			return fallback(err)
		}
	})
	if !r.IsErrorRetryable(errFatal) {
		t.Error("the user's Classify was not asked")
	}
	if !r.IsErrorRetryable(errBusy) {
		t.Error("the default, to which it falls back, was not asked")
	}
	if r.IsErrorRetryable(retry.Mark(errFatal, retry.Fatal)) {
		t.Error("the user's Classify overruled a mark")
	}
}

type slowDown time.Duration

func (slowDown) Error() string               { return "slow down" }
func (s slowDown) RetryAfter() time.Duration { return time.Duration(s) }

func TestBackoffRange(t *testing.T) {
	defaults := retry.NewStandard()
	huge := retry.NewStandard(func(o *retry.StandardOptions) {
		o.BaseDelay, o.MaxBackoff, o.MaxHint = math.MaxInt64/4+1, math.MaxInt64, math.MaxInt64
	})
	for _, tt := range []struct {
		reason    string
		r         *retry.Standard
		attempt   int
		err       error
		low, high time.Duration
	}{
		{"the first retry", defaults, 1, errBusy, 0, 50 * time.Millisecond},
		{"an attempt below 1", defaults, math.MinInt, errBusy, 0, 50 * time.Millisecond},
		{"doubling", defaults, 4, errBusy, 0, 400 * time.Millisecond},
		{"a throttle", defaults, 2, errThrottle, 0, 2 * time.Second},
		{"the cap", defaults, 64, errBusy, 0, 20 * time.Second},
		{"the largest attempt", defaults, math.MaxInt, errBusy, 0, 20 * time.Second},
		{"a shift that would overflow", huge, 3, errBusy, 0, math.MaxInt64},
		{"a hint", defaults, 1, slowDown(5 * time.Second), 5 * time.Second, 6 * time.Second},
		{"the outer of two hints", defaults, 1, retry.After(slowDown(time.Hour), 5*time.Second), 5 * time.Second, 6 * time.Second},
		{"the longer of two joined", defaults, 1, errors.Join(slowDown(1), slowDown(5*time.Second)), 5 * time.Second, 6 * time.Second},
		{"the largest hint", huge, 1, slowDown(math.MaxInt64), math.MaxInt64, math.MaxInt64},
	} {
		least, most := time.Duration(math.MaxInt64), time.Duration(math.MinInt64)
		for range 1000 {
			d, err := tt.r.RetryDelay(tt.attempt, tt.err)
			if err != nil {
				t.Fatal(err)
			}
			least, most = min(least, d), max(most, d)
		}
		slack := (tt.high - tt.low) / 10
		if least < tt.low || least > tt.low+slack {
			t.Errorf("%s: the shortest delay is %v, want just above %v", tt.reason, least, tt.low)
		}
		if most > tt.high || most < tt.high-slack {
			t.Errorf("%s: the longest delay is %v, want just below %v", tt.reason, most, tt.high)
		}
	}
}
