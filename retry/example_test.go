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
		if attempts++; attempts < 3 {
			return 0, retry.Mark(errors.New("replica is catching up"), retry.Transient)
		}
		return 42, nil
	})
	fmt.Println(price, err, attempts)
	// Output: 42 <nil> 3
}

// A sqlError is an error type that package retry knows nothing about.
type sqlError struct{ state string }

func (e sqlError) Error() string { return "SQLSTATE " + e.state }

// A loop of your own, with your own error types.
func ExampleCall() {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Name = "orders"
		o.Classify = func(err error) retry.Class {
			if errors.Is(err, sqlError{"40001"}) { // a serialization failure
				return retry.Transient
			}
			return retry.Classify(err)
		}
	})
	commit := func(context.Context) error { return sqlError{"40001"} }

	call := r.Begin(context.Background())
	for {
		again, err := call.Next(commit(call.Context()))
		if !again {
			fmt.Println(err)
			break
		}
	}
	// Output: SQLSTATE 40001; gave up on "orders" after 3 attempts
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
		if attempts++; attempts == 1 {
			return nil, errors.New("connection reset by peer")
		}
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})
	_, _, err := middleware.DecorateHandler(smithyhttp.NewClientHandlerWithOptions(client), stack).Handle(context.Background(), nil)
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
