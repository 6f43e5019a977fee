package sdk

import (
	"context"
	"crypto/tls"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	awsratelimit "github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	dynamodbtypes "github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
)

type (
	wrapper   struct{ error }
	retryable struct {
		wrapper
		is bool
	}
	canceled struct {
		wrapper
		is bool
	}
	connection struct {
		wrapper
		is bool
	}
	temporary struct {
		wrapper
		is bool
	}
	timeout struct {
		wrapper
		is bool
	}
)

func (w wrapper) Unwrap() error            { return w.error }
func (e retryable) RetryableError() bool   { return e.is }
func (e canceled) CanceledError() bool     { return e.is }
func (e connection) ConnectionError() bool { return e.is }
func (e temporary) Temporary() bool        { return e.is }
func (e timeout) Timeout() bool            { return e.is }

var codes = slices.Concat(
	slices.Sorted(maps.Keys(awsretry.DefaultThrottleErrorCodes)),
	slices.Sorted(maps.Keys(awsretry.DefaultRetryableErrorCodes)),
	[]string{"AccessDenied", "NoSuchKey", "ValidationException", "throttling", ""},
)

// randomError builds a tree of everything that the SDK looks at.
// dns is the tree's only DNS error.
func randomError(rng *rand.Rand, depth int, dns *net.DNSError) error {
	if depth == 0 {
		return pick[error](rng,
			errors.New("unknown"), errors.New("read: connection reset by peer"), errors.New("connection refused"),
			net.ErrClosed, syscall.ECONNREFUSED, syscall.EMFILE, syscall.EPIPE, os.ErrDeadlineExceeded,
			context.Canceled, context.DeadlineExceeded, dns,
			&smithy.GenericAPIError{Code: pick(rng, codes...)}, &smithy.GenericAPIError{Code: pick(rng, codes...)},
			&dynamodbtypes.ResourceNotFoundException{}, &dynamodbtypes.ProvisionedThroughputExceededException{},
		)
	}
	inner, is := randomError(rng, depth-1, dns), rng.IntN(2) == 0
	if rng.IntN(8) == 0 {
		return errors.Join(inner, randomError(rng, depth-1, dns))
	}
	return pick(rng,
		fmt.Errorf("wrapped: %w", inner), errors.New("flattened: "+inner.Error()),
		responseError(pick(rng, 400, 404, 408, 429, 429, 500, 501, 502, 503, 504), inner), responseError(429, inner),
		error(&url.Error{Op: "Get", Err: inner}), error(&net.OpError{Op: pick(rng, "dial", "Dial", "read", "accept"), Err: inner}),
		error(&smithy.OperationError{Err: inner}), error(&smithyhttp.RequestSendError{Err: inner}), error(&smithy.CanceledError{Err: inner}),
		pick[error](rng, retryable{wrapper{inner}, is}, canceled{wrapper{inner}, is}, connection{wrapper{inner}, is}),
		pick[error](rng, temporary{wrapper{inner}, is}, timeout{wrapper{inner}, is}),
	)
}

// anyError returns a random tree to which no departure applies.
func anyError(rng *rand.Rand) error {
	for {
		dns := &net.DNSError{IsNotFound: rng.IntN(3) == 0, IsTemporary: rng.IntN(3) == 0, IsTimeout: rng.IntN(3) == 0}
		if err := randomError(rng, rng.IntN(5), dns); !departs(err) {
			return err
		}
	}
}

var (
	failedIO = regexp.MustCompile(`read: (broken pipe|connection refused|too many open files)|: i/o timeout`)
	sdkTexts = regexp.MustCompile(`connection (reset|refused)|use of closed network connection`)
)

// departs reports whether randomError's parts have combined into a departure: a fault
// that the SDK does not know, a 408 without a code, or a 4xx with a text that the SDK reads.
func departs(err error) bool {
	var response *awshttp.ResponseError
	is4xx := errors.As(err, &response) && response.HTTPStatusCode()/100 == 4
	if is4xx && response.HTTPStatusCode() == 408 && !errors.As(err, new(smithy.APIError)) {
		return true
	}
	return failedIO.MatchString(err.Error()) || is4xx && sdkTexts.MatchString(err.Error())
}

func sdkClass(err error) retry.Class {
	switch {
	case !awsretry.IsErrorRetryables(awsretry.DefaultRetryables).IsErrorRetryable(err).Bool():
		return retry.Fatal
	case awsretry.IsErrorThrottles(awsretry.DefaultThrottles).IsErrorThrottle(err).Bool():
		return retry.Throttle
	}
	return retry.Transient
}

func TestClassifyMatches(t *testing.T) {
	rng, seen := seeded(1), map[retry.Class]int{}
	for range 50_000 {
		err := anyError(rng)
		got, want := retry.Classify(err), sdkClass(err)
		seen[want]++
		if got != want {
			t.Fatalf("%T %q: got %v, want %v", err, err, got, want)
		}
	}
	if min(seen[retry.Fatal], seen[retry.Transient], seen[retry.Throttle]) < 2000 {
		t.Errorf("too few of some class: %v", seen)
	}
}

type sqlError struct{ state, text string }

func (e sqlError) Error() string    { return e.text }
func (e sqlError) SQLState() string { return e.state }

// Each departure is checked on both sides, so that the docs stay true of the SDK.
func TestDeparturesOfClassify(t *testing.T) {
	const fatal, transient = retry.Fatal, retry.Transient
	inURL := func(err error) error { return &url.Error{Op: "Get", Err: err} }
	sent := func(err error) error { return &smithyhttp.RequestSendError{Err: inURL(err)} }
	for name, tt := range map[string]struct {
		err          error
		ours, theirs retry.Class
	}{
		"failed write":      {&net.OpError{Op: "write", Err: os.NewSyscallError("write", syscall.EPIPE)}, transient, fatal},
		"HTTP/2 reset":      {errors.New("stream error: stream ID 1; INTERNAL_ERROR; received from peer"), transient, fatal},
		"HTTP/2 GOAWAY":     {inURL(errors.New("http2: server sent GOAWAY and closed the connection")), transient, fatal},
		"cut response":      {inURL(errors.New(`net/http: HTTP/1.x transport connection broken: malformed HTTP response "H"`)), transient, fatal},
		"proxy":             {inURL(errors.New("Bad Gateway")), transient, fatal},
		"SQL connection":    {driver.ErrBadConn, transient, fatal},
		"flattened timeout": {errors.New("dial tcp 127.0.0.1:1: i/o timeout"), transient, fatal},

		"unexpected EOF":      {io.ErrUnexpectedEOF, transient, fatal},
		"EOF of a request":    {inURL(io.EOF), transient, fatal},
		"EOF of a connection": {&net.OpError{Op: "socks connect", Err: io.EOF}, transient, fatal},

		"their certificate": {sent(&tls.CertificateVerificationError{Err: io.EOF}), fatal, transient},
		"our certificate":   {sent(&net.OpError{Op: "remote error", Err: tls.AlertError(116)}), fatal, transient},
		"no TLS":            {sent(http.ErrSchemeMismatch), fatal, transient},

		"text of a 400":      {responseError(400, errors.New("connection reset")), fatal, transient},
		"text of a SQLSTATE": {sqlError{"22P02", "connection reset"}, fatal, transient},
		"SQL shutdown":       {sqlError{"57P01", "shutting down"}, transient, fatal},
		"SQL deadlock":       {sqlError{"40P01", "deadlock"}, retry.Conflict, fatal},

		"attempts spent": {&smithy.OperationError{Err: &awsretry.MaxAttemptsError{Err: responseError(503, io.EOF)}}, fatal, transient},
		"quota exceeded": {errors.Join(responseError(503, io.EOF), fmt.Errorf("%w", awsratelimit.QuotaExceededError{})), fatal, transient},
	} {
		if ours, theirs := retry.Classify(tt.err), sdkClass(tt.err); ours != tt.ours || theirs != tt.theirs {
			t.Errorf("%s: we say %v, and the SDK %v", name, ours, theirs)
		}
	}
}

func TestMarksReachTheSDKsRetryer(t *testing.T) {
	busy := responseError(503, io.EOF)
	for err, want := range map[error]retry.Class{
		retry.Mark(busy, retry.Fatal): retry.Fatal, &retry.Error{Last: busy}: retry.Fatal, retry.After(io.EOF, time.Second): retry.Transient,
	} {
		if got := sdkClass(err); got != want {
			t.Errorf("%v: the SDK says %v", err, got)
		}
	}
}
