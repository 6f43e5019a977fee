package sdk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/bedrockruntime"
	bedrocktypes "github.com/aws/aws-sdk-go-v2/service/bedrockruntime/types"
	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go/eventstream"

	"github.com/retryquota/retryquota/retry"
)

const attemptTimeout = 200 * time.Millisecond

func withAttemptTimeout(o *retry.StandardOptions) { o.AttemptTimeout = attemptTimeout }

// lab/oldsdk has the long polls of Step Functions and SWF.
func TestAttemptTimeoutSparesLongPolls(t *testing.T) {
	for name, tt := range map[string]struct {
		operation func(context.Context, aws.Config) error
		spared    bool
	}{
		"SQS": {receive, true},
		"Kinesis, known only by the SDK's mark": {func(ctx context.Context, cfg aws.Config) error {
			_, err := kinesis.NewFromConfig(cfg).ReceiveQueueRecords(ctx, &kinesis.ReceiveQueueRecordsInput{
				QueueARN: aws.String("arn:aws:kinesis:us-east-1:123456789012:stream/s/queue/q"),
			})
			return err
		}, true},
		"another call to SQS": {func(ctx context.Context, cfg aws.Config) error {
			_, err := sqs.NewFromConfig(cfg).ListQueues(ctx, nil)
			return err
		}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(withAttemptTimeout)
			err := tt.operation(t.Context(), direct(slow(time.Second, scripted(ok)), r, r.Attach))
			if tt.spared && err != nil {
				t.Errorf("%s: got %v, want no timeout", name, err)
			}
			if !tt.spared && !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("%s: got %v, want a timeout", name, err)
			}
		})
	}
}

// sendChunk sends one event of a Bedrock model's output.
func sendChunk(w http.ResponseWriter) {
	_ = eventstream.NewEncoder().Encode(w, eventstream.Message{
		Headers: eventstream.Headers{
			{Name: ":message-type", Value: eventstream.StringValue("event")},
			{Name: ":event-type", Value: eventstream.StringValue("chunk")},
			{Name: ":content-type", Value: eventstream.StringValue("application/json")},
		},
		Payload: []byte(`{"bytes":"aGk="}`),
	})
	w.(http.Flusher).Flush()
}

// overTLS starts a service that speaks HTTP/1.1, or HTTP/2 as two-way streams need.
func overTLS(t *testing.T, http2 bool, handler http.HandlerFunc) *service {
	s := &service{Server: httptest.NewUnstartedServer(handler)}
	s.EnableHTTP2 = http2
	s.StartTLS()
	t.Cleanup(s.Close)
	return s
}

func bedrock(t *testing.T, r *rig, handler http.HandlerFunc) *bedrockruntime.Client {
	return bedrockruntime.NewFromConfig(overTLS(t, true, handler).config(r, r.Attach))
}

func TestAttemptTimeoutSparesATwoWayStream(t *testing.T) {
	r := newRig(withAttemptTimeout)
	client := bedrock(t, r, func(w http.ResponseWriter, req *http.Request) {
		// Not even the headers are sent until the caller has spoken.
		if _, err := eventstream.NewDecoder().Decode(req.Body, nil); err == nil {
			sendChunk(w)
			_, _ = io.Copy(io.Discard, req.Body)
		}
	})
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	out, err := client.InvokeModelWithBidirectionalStream(ctx, &bedrockruntime.InvokeModelWithBidirectionalStreamInput{ModelId: aws.String("model")})
	if err != nil {
		t.Fatal(err)
	}
	stream := out.GetStream()
	defer func() { _ = stream.Close() }()
	time.Sleep(2 * attemptTimeout)
	err = stream.Send(ctx, &bedrocktypes.InvokeModelWithBidirectionalStreamInputMemberChunk{Value: bedrocktypes.BidirectionalInputPayloadPart{Bytes: []byte("hello")}})
	if err != nil {
		t.Fatal(err)
	}
	if event := <-stream.Events(); event == nil {
		t.Errorf("the stream ended: %v", stream.Err())
	}
}

func TestAttemptTimeoutSparesAOneWayStream(t *testing.T) {
	r := newRig(withAttemptTimeout, func(o *retry.StandardOptions) { o.MaxAttempts = 10 })
	client := bedrock(t, r, func(w http.ResponseWriter, _ *http.Request) {
		w.(http.Flusher).Flush()
		time.Sleep(2 * attemptTimeout)
		sendChunk(w)
	})
	out, err := client.InvokeModelWithResponseStream(t.Context(), &bedrockruntime.InvokeModelWithResponseStreamInput{ModelId: aws.String("model")})
	if err != nil {
		t.Fatal(err)
	}
	stream := out.GetStream()
	defer func() { _ = stream.Close() }()
	if event := <-stream.Events(); event == nil {
		t.Errorf("the stream ended: %v", stream.Err())
	}
}

// A body that the SDK reads before it returns is part of the attempt, whatever the status was.
func TestAttemptTimeoutCoversABodyThatStalls(t *testing.T) {
	for _, tt := range []struct {
		status int
		http2  bool
	}{{200, false}, {200, true}, {400, true}} {
		var requests atomic.Int64
		s := overTLS(t, tt.http2, func(w http.ResponseWriter, r *http.Request) {
			if requests.Add(1) > 1 {
				fmt.Fprint(w, "{}")
				return
			}
			_, _ = io.Copy(io.Discard, r.Body)
			w.WriteHeader(tt.status)
			fmt.Fprint(w, "{")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		})
		r := newRig(withAttemptTimeout, func(o *retry.StandardOptions) { o.MaxAttempts = 10 })
		err := listTables(t.Context(), s.config(r, r.Attach))
		if err != nil {
			t.Errorf("%+v: %v", tt, err)
		}
		if first := r.events[0].Err; !errors.Is(first, context.DeadlineExceeded) || errors.Is(first, context.Canceled) {
			t.Errorf("%+v: the first attempt's error is %v, want a timeout", tt, first)
		}
	}
}

func TestAttemptTimeoutSparesADownload(t *testing.T) {
	const timeout = 300 * time.Millisecond
	var requests atomic.Int64
	s := newService(t)
	s.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) > 1 {
			w.(http.Flusher).Flush()
		}
		select {
		case <-r.Context().Done():
		case <-time.After(3 * timeout):
			fmt.Fprint(w, "late")
		}
	})
	r := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout, o.MaxAttempts = timeout, 10 })
	out, err := newS3(s.config(r, r.Attach)).GetObject(t.Context(), &s3.GetObjectInput{Bucket: aws.String("bucket"), Key: aws.String("key")})
	if err != nil {
		t.Fatal(err)
	}
	defer out.Body.Close()
	if body, err := io.ReadAll(out.Body); string(body) != "late" || !errors.Is(r.events[0].Err, context.DeadlineExceeded) {
		t.Errorf("read %q, %v, after %v", body, err, r.events[0].Err)
	}
}
