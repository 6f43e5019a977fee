package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/aws/smithy-go/metrics"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
)

func ExampleDo() {
	r := retry.NewStandard() // one for each dependency, shared by all its calls

	attempts := 0
	price, err := retry.Do(context.Background(), r, func(context.Context) (int, error) {
		attempts++
		if attempts == 1 {
			return 0, retry.Mark(errors.New("replica is catching up"), retry.Transient)
		}
		return 42, nil
	})
	fmt.Println(price, err, attempts)
	// Output: 42 <nil> 2
}

func ExampleRun() {
	r := retry.NewStandard()

	attempts := 0
	err := retry.Run(context.Background(), r, func(context.Context) error {
		attempts++
		if attempts == 1 {
			return io.ErrUnexpectedEOF // as when a connection breaks
		}
		return nil
	})
	fmt.Println(err, attempts)
	// Output: <nil> 2
}

// Each attempt goes to the next replica.
func ExampleAttempt() {
	replicas := []string{"primary", "standby"}
	err := retry.Run(context.Background(), retry.NewStandard(), func(ctx context.Context) error {
		replica := replicas[(retry.Attempt(ctx)-1)%len(replicas)]
		fmt.Println("attempt", retry.Attempt(ctx), "goes to the", replica)
		if replica == "primary" {
			return io.ErrUnexpectedEOF
		}
		return nil
	})
	fmt.Println(err)
	// Output:
	// attempt 1 goes to the primary
	// attempt 2 goes to the standby
	// <nil>
}

// A schedule of your own. An error from it ends the call.
func ExampleBackoffFunc() {
	schedule := []time.Duration{time.Millisecond, 5 * time.Millisecond}
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts = 10
		o.Backoff = retry.BackoffFunc(func(attempt int, _ error) (time.Duration, error) {
			if attempt > len(schedule) {
				return 0, errors.New("the schedule is used up")
			}
			return schedule[attempt-1], nil
		})
	})
	fmt.Println(retry.Run(context.Background(), r, func(context.Context) error { return io.ErrUnexpectedEOF }))
	// Output: unexpected EOF; gave up after 3 attempts: the schedule is used up
}

// Took is the time of one attempt, without the waits before it.
func ExampleEvent() {
	const slow = 10 * time.Millisecond
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Took >= slow {
				fmt.Println("attempt", e.Attempt, "was slow, and", e.Outcome)
			}
		}
	})
	_ = retry.Run(context.Background(), r, func(context.Context) error {
		time.Sleep(slow)
		return nil
	})
	// Output: attempt 1 was slow, and succeeded
}

// A tool that should keep trying for 15 s.
func ExampleStandardOptions() {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts, o.BaseDelay, o.MaxHold = 5, time.Second, 15*time.Second
	})
	fmt.Println(retry.Run(context.Background(), r, func(context.Context) error { return nil }))
	// Output: <nil>
}

// A health page can show what the retryer has learned from its calls.
func ExampleStandard_Status() {
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 1 })
	for range 6 {
		_ = retry.Run(context.Background(), r, func(context.Context) error { return io.ErrUnexpectedEOF })
	}
	status := r.Status()
	fmt.Println("down:", status.Down, "held:", status.Held, "tokens:", status.Balance)
	// Output: down: true held: 0 tokens: 500
}

// errLocked is an error that package retry knows nothing about.
var errLocked = errors.New("the table is locked")

// A loop of your own, with your own error types.
func ExampleCall() {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Name = "orders"
		o.MaxHold = 0 // a lock is no restart, so fail at once
		o.Classify = func(err error) retry.Class {
			if errors.Is(err, errLocked) {
				return retry.Transient
			}
			return retry.Classify(err)
		}
	})
	commit := func(context.Context) error { return errLocked }

	call := r.Begin(context.Background())
	defer call.Abandon()
	for call.Wait() == nil {
		if again, _ := call.Decide(commit(call.Context()), retry.ReplaySafe); !again {
			break
		}
	}
	fmt.Println(call.Wait()) // the call's error, or nil
	// Output: the table is locked; gave up on "orders" after 3 attempts
}

// A loop that frees the failed attempt's response before it waits.
func ExampleCall_Decide() {
	statuses := []int{503, 200}
	send := func(context.Context) (io.Closer, error) {
		code := statuses[0]
		statuses = statuses[1:]
		if code != 200 {
			return http.NoBody, retry.Mark(fmt.Errorf("status %d", code), retry.Transient)
		}
		return http.NoBody, nil
	}

	call := retry.NewStandard().Begin(context.Background())
	defer call.Abandon()
	for {
		if err := call.Wait(); err != nil {
			fmt.Println(err)
			break
		}
		body, err := send(call.Context())
		if again, final := call.Decide(err, retry.ReplaySafe); !again {
			fmt.Println("done:", final)
			break
		}
		fmt.Println("freeing the response of:", err)
		_ = body.Close()
	}
	// Output:
	// freeing the response of: status 503
	// done: <nil>
}

// A retry after a conflict is free, so a busy row cannot drain the quota. PostgreSQL's
// serialization failures and deadlocks are conflicts without a mark.
func ExampleConflict() {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Observe = func(_ context.Context, e retry.Event) { fmt.Println(e.Outcome, "with", e.Balance, "tokens") }
	})
	version, stored := 1, 2
	_, _ = retry.Do(context.Background(), r, func(context.Context) (int, error) {
		if version != stored {
			version = stored // read the row again
			return 0, retry.Mark(errors.New("the row has changed"), retry.Conflict)
		}
		return version + 1, nil
	})
	// Output:
	// retrying with 501 tokens
	// succeeded with 501 tokens
}

// A batch that the server takes two items at a time needs more than MaxAttempts attempts.
func ExampleProgress() {
	items := []string{"a", "b", "c", "d", "e", "f", "g"}
	write := func(items []string) (unprocessed []string) { return items[min(2, len(items)):] }

	attempts := 0
	_, err := retry.Do(context.Background(), retry.NewStandard(), func(context.Context) (int, error) {
		attempts++
		items = write(items)
		if len(items) > 0 {
			return 0, retry.Progress(fmt.Errorf("%d items are left", len(items)))
		}
		return 0, nil
	})
	fmt.Println(attempts, err)
	// Output: 4 <nil>
}

func ExampleStandard_With() {
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.Name = "search" })
	quick := r.With(func(o *retry.StandardOptions) { o.MaxAttempts, o.MaxHold = 2, 0 }) // on r's quota

	_, err := retry.Do(context.Background(), quick, func(context.Context) (int, error) {
		return 0, retry.Mark(errors.New("busy"), retry.Transient)
	})
	fmt.Println(err)
	// Output: busy; gave up on "search" after 2 attempts
}

func ExampleWatch() {
	ctx, gaveUp := retry.Watch(context.Background())
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 2 })
	_ = retry.Run(ctx, r, func(context.Context) error { return retry.Mark(errors.New("busy"), retry.Transient) })
	fmt.Println("tell our own caller not to retry:", gaveUp())
	// Output: tell our own caller not to retry: true
}

func ExampleAfter() {
	_, err := retry.Do(context.Background(), retry.NewStandard(), func(context.Context) (int, error) {
		return 0, retry.After(errors.New("daily limit reached"), 6*time.Hour)
	})
	var stop *retry.Error
	if errors.As(err, &stop) {
		fmt.Println(stop.Reason)
		fmt.Println(stop)
	}
	// Output:
	// hint_too_long
	// daily limit reached; gave up after 1 attempt: the server asked for a wait of 6h0m0s, above MaxHint (1m0s)
}

// Retries for a plain smithy-go stack. A generated client takes r.Attach in its APIOptions.
func ExampleStandard_Attach() {
	r := retry.NewStandard()
	stack := middleware.NewStack("GetItem", smithyhttp.NewStackRequest)
	if err := r.Attach(stack); err != nil {
		panic(err)
	}

	attempts := 0
	client := smithyhttp.ClientDoFunc(func(*http.Request) (*http.Response, error) {
		attempts++
		if attempts == 1 {
			return nil, errors.New("connection reset by peer")
		}
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})
	handler := smithyhttp.NewClientHandler(client) //nolint:staticcheck // smithy-go v1.21.0 has no other constructor
	_, _, err := middleware.DecorateHandler(handler, stack).Handle(context.Background(), nil)
	fmt.Println(attempts, err)
	// Output: 2 <nil>
}

func ExampleLogObserver() {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Name, o.MaxAttempts, o.BaseDelay = "search", 2, 0
		o.Observe = retry.LogObserver(textLogger(os.Stdout))
	})
	_, _ = retry.Do(context.Background(), r, func(context.Context) (int, error) {
		return 0, errors.New("connection reset by peer")
	})
	// Output:
	// level=INFO msg="call retrying" name=search attempt=1 error="connection reset by peer" class=transient delay=0s cost=14 balance=486
	// level=WARN msg="call stopped" name=search attempt=2 error="connection reset by peer" class=transient reason=attempts_spent balance=486
}

// textLogger leaves out the time.
func textLogger(w io.Writer) *slog.Logger {
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}))
}

func ExampleMeterObserver() {
	var provider metrics.MeterProvider = metrics.NopMeterProvider{} // the one that your SDK clients use
	observe, err := retry.MeterObserver(provider)
	if err != nil {
		panic(err)
	}
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.Name, o.Observe = "search", observe })
	fmt.Println(retry.Do(context.Background(), r, func(context.Context) (string, error) { return "found", nil }))
	// Output: found <nil>
}
