package sdk

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go/middleware"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// A reply is a status and, for a failure, an error code.
type reply struct {
	status int
	code   string
}

var (
	ok        = reply{status: 200}
	busy      = reply{503, "ServiceUnavailable"}
	throttled = reply{400, "ThrottlingException"}
	denied    = reply{403, "AccessDenied"}
)

// A service is a loopback server that speaks enough of DynamoDB, S3 and SQS.
type service struct {
	*httptest.Server
	header http.Header // added to each answer

	mu     sync.Mutex
	script []reply // the last one repeats
	bodies [][]byte
}

func newService(t *testing.T, script ...reply) *service {
	s := &service{script: script, header: http.Header{}}
	s.Server = httptest.NewServer(s)
	t.Cleanup(s.Close)
	return s
}

func (s *service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	s.mu.Lock()
	s.bodies = append(s.bodies, body)
	answer := s.script[min(len(s.bodies), len(s.script))-1]
	s.mu.Unlock()

	for name, values := range s.header {
		w.Header()[name] = values
	}
	w.WriteHeader(answer.status)
	switch isJSON := r.Header.Get("X-Amz-Target") != ""; {
	case isJSON && answer == ok:
		fmt.Fprint(w, "{}")
	case isJSON:
		fmt.Fprintf(w, `{"__type":%q,"message":"no"}`, answer.code)
	case answer != ok:
		fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", answer.code)
	}
}

func (s *service) requests() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.bodies)
}

// config has dummy credentials, and reads nothing from the environment.
func (s *service) config(r aws.Retryer, options ...func(*middleware.Stack) error) aws.Config {
	cfg := aws.Config{
		Region: "us-east-1", BaseEndpoint: &s.URL, HTTPClient: s.Client(), APIOptions: options,
		Credentials: credentials.NewStaticCredentialsProvider("AKIDEXAMPLE", "dummy", ""),
	}
	if r != nil {
		cfg.Retryer = func() aws.Retryer { return r }
	}
	return cfg
}

func newS3(cfg aws.Config) *s3.Client {
	return s3.NewFromConfig(cfg, func(o *s3.Options) { o.UsePathStyle = true })
}

func listTables(ctx context.Context, cfg aws.Config) error {
	_, err := dynamodb.NewFromConfig(cfg).ListTables(ctx, nil)
	return err
}

func receive(ctx context.Context, cfg aws.Config) error {
	_, err := sqs.NewFromConfig(cfg).ReceiveMessage(ctx, &sqs.ReceiveMessageInput{QueueUrl: cfg.BaseEndpoint, WaitTimeSeconds: 20})
	return err
}

// operations has one call for each client.
var operations = map[string]func(context.Context, aws.Config) error{
	"DynamoDB": listTables,
	"SQS":      receive,
	"S3": func(ctx context.Context, cfg aws.Config) error {
		_, err := newS3(cfg).DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: aws.String("bucket"), Key: aws.String("key")})
		return err
	},
}

type backoff time.Duration

func (b backoff) BackoffDelay(int, error) (time.Duration, error) { return time.Duration(b), nil }

// A rig is a retryer without backoff, with its quota and its events.
type rig struct {
	*retry.Standard
	quota *ratelimit.TokenRateLimit

	mu     sync.Mutex
	events []retry.Event
}

func newRig(optFns ...func(*retry.StandardOptions)) *rig {
	r := &rig{quota: ratelimit.NewTokenRateLimit(500)}
	r.Standard = retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.Backoff = r.quota, backoff(0)
		o.Observe = func(_ context.Context, e retry.Event) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.events = append(r.events, e)
		}
		for _, fn := range optFns {
			fn(o)
		}
	})
	return r
}

// story is the events, as "attempt outcome reason balance".
func (r *rig) story() (story string) {
	for _, e := range r.events {
		story += fmt.Sprintf("%d %v %v %d; ", e.Attempt, e.Outcome, e.Reason, e.Balance)
	}
	return story
}
