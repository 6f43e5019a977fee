package adapters

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// An answerError is a failed reply, as a client library would return it.
type answerError struct{ reply }

func (e *answerError) Error() string             { return fmt.Sprint("status ", e.status) }
func (e *answerError) HTTPStatusCode() int       { return e.status }
func (e *answerError) RetryAfter() time.Duration { return e.hint }
func (e *answerError) RetryRefused() bool        { return e.refused }

func (r reply) asError() error {
	if r.err != nil || r.status == http.StatusOK {
		return r.err
	}
	return &answerError{r}
}

func TestDo(t *testing.T) {
	check(t, "Do", func(ctx context.Context, _ *testing.T, r *retry.Standard, s *server) error {
		_, err := retry.Do(ctx, r, func(ctx context.Context) (int, error) { return 0, s.serve(ctx).asError() })
		return err
	})
}

func TestCall(t *testing.T) {
	check(t, "Call", func(ctx context.Context, _ *testing.T, r *retry.Standard, s *server) error {
		call := r.Begin(ctx)
		defer call.Abandon()
		for {
			if again, err := call.Next(s.serve(call.Context()).asError()); !again {
				return err
			}
		}
	})
}
