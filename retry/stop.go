package retry

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// A stop is why a call makes no further attempt. Functions return a nil *stop to go on, as they would a nil error.
type stop struct {
	reason Reason
	cause  error // if the reason has more to say
}

func noTimeFor(wait time.Duration) *stop {
	return &stop{Deadline, fmt.Errorf("no time for a wait of %v: %w", wait, context.DeadlineExceeded)}
}

// refusal returns the stop of a call whose quota has returned err.
func refusal(ctx context.Context, err error) *stop {
	if ctx.Err() != nil {
		return contextEnd(ctx)
	}
	return &stop{QuotaExceeded, err}
}

// contextErr returns the error of a context that has ended, or whose deadline has just passed.
func contextErr(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return context.DeadlineExceeded
}

// contextEnd returns the stop of a call whose context has ended.
func contextEnd(ctx context.Context) *stop {
	why := &stop{Canceled, contextErr(ctx)}
	if errors.Is(why.cause, context.DeadlineExceeded) {
		why.reason = Deadline
	}
	if cause := context.Cause(ctx); cause != nil && !errors.Is(why.cause, cause) {
		why.cause = fmt.Errorf("%w: %w", why.cause, cause)
	}
	return why
}
