package sdk

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"golang.org/x/time/rate"

	"github.com/retryquota/retryquota/retry"
)

var quiet = flag.Bool("quiet", false, "the machine is otherwise idle, so require Adaptive to keep close to the limit in real time")

func adaptive(o *retry.StandardOptions) { o.Adaptive = true }

// A throttler limits requests in real time, with bursts of a tenth of a second.
type throttler struct {
	*rate.Limiter
	requests atomic.Int64
}

func newThrottler(perSecond int) *throttler {
	return &throttler{Limiter: rate.NewLimiter(rate.Limit(perSecond), perSecond/10)}
}

func (l *throttler) allow() bool {
	l.requests.Add(1)
	return l.Allow()
}

// runJob has workers share calls against l. None may be lost. A busy machine can make the job
// slow or uneven, so its time and load have tight bounds only with -quiet.
func runJob(t *testing.T, l *throttler, workers, calls int, call func(i int) error) {
	var next atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range workers {
		wg.Go(func() {
			for i := int(next.Add(1)); i <= calls; i = int(next.Add(1)) {
				if err := call(i); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	slowdown := time.Since(start).Seconds() * float64(l.Limit()) / float64(calls-l.Burst())
	load := float64(l.requests.Load()) / float64(calls)
	t.Logf("%.2f times the ideal time; %.2f requests for each call", slowdown, load)
	if load > 1.6 || *quiet && (slowdown > 1.2 || load > 1.2) {
		t.Error("that is too far from the limit")
	}
}

func TestAdaptiveUploadsAtTheLimit(t *testing.T) {
	const uploads = 1000
	l := newThrottler(250)
	var stored sync.Map
	s := newService(t)
	s.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if !l.allow() {
			w.WriteHeader(http.StatusServiceUnavailable)
			fmt.Fprint(w, "<Error><Code>SlowDown</Code></Error>")
			return
		}
		stored.Store(r.URL.Path, string(body))
	})
	r := retry.NewStandard(adaptive)
	client := newS3(s.config(r, r.Attach))
	runJob(t, l, 50, uploads, func(i int) error {
		_, err := client.PutObject(t.Context(), &s3.PutObjectInput{
			Bucket: aws.String("bucket"), Key: aws.String(fmt.Sprint(i)), Body: strings.NewReader(fmt.Sprint("object ", i)),
		})
		return err
	})
	for i := 1; i <= uploads; i++ {
		if body, _ := stored.Load(fmt.Sprint("/bucket/", i)); body != fmt.Sprint("object ", i) {
			t.Fatalf("object %d is %q", i, body)
		}
	}
}

// Turns are then closer together than timers are exact.
func TestAdaptiveAtAHighRate(t *testing.T) {
	l, r := newThrottler(10_000), retry.NewStandard(adaptive)
	errThrottled := retry.Mark(errors.New("slow down"), retry.Throttle)
	runJob(t, l, 200, 20_000, func(int) error {
		_, err := retry.Do(t.Context(), r, func(context.Context) (int, error) {
			defer time.Sleep(2 * time.Millisecond)
			if !l.allow() {
				return 0, errThrottled
			}
			return 0, nil
		})
		return err
	})
}

func TestAdaptiveObeysTheClientsSingleAttempt(t *testing.T) {
	s, r := newService(t, throttled), retry.NewStandard(adaptive)
	cfg := s.config(r, r.Attach)
	cfg.RetryMaxAttempts = 1
	if err := listTables(t.Context(), cfg); !errors.As(err, new(*awsretry.MaxAttemptsError)) || s.requests() != 1 {
		t.Errorf("%v after %d requests", err, s.requests())
	}
}

func TestAdaptiveWithoutAttachPacesButCountsThrottles(t *testing.T) {
	var last retry.Event
	r := newRig(adaptive, func(o *retry.StandardOptions) {
		o.Observe = func(_ context.Context, e retry.Event) { last = e }
	})
	s := newService(t, throttled)
	cfg := s.config(r)
	cfg.RetryMaxAttempts = 3
	if err := listTables(t.Context(), cfg); err == nil || s.requests() != 3 {
		t.Errorf("%v after %d requests", err, s.requests())
	}
	if last.Cost != 5 || last.Rate <= 0 {
		t.Errorf("the last event is %+v", last)
	}
}
