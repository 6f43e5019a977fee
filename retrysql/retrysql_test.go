package retrysql_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

// The tests on real servers are in lab/postgres and lab/clients.

type sqlError string

func (e sqlError) Error() string    { return "SQLSTATE " + string(e) + ": conn closed" }
func (e sqlError) SQLState() string { return string(e) }

// errStall makes a step wait until its context ends, and errLate makes it succeed only then.
var errStall, errLate = errors.New("stall"), errors.New("late")

// errGaveUp makes a step wait until its context ends, and then fail without saying why.
var errGaveUp = errors.New("gave up")

// A script is a transaction in which one step fails once.
type script struct {
	step  string
	err   error
	steps []string
}

func (s *script) do(ctx context.Context, step string) error {
	s.steps = append(s.steps, step)
	if step != s.step {
		return ctx.Err()
	}
	s.step = ""
	switch {
	case errors.Is(s.err, errStall):
		<-ctx.Done()
		return ctx.Err()
	case errors.Is(s.err, errLate):
		<-ctx.Done()
		return nil
	case errors.Is(s.err, errGaveUp):
		<-ctx.Done()
	}
	return s.err
}

func (s *script) begin(ctx context.Context) (*script, error) { return s, s.do(ctx, "begin") }
func (s *script) Commit(ctx context.Context) error           { return s.do(ctx, "commit") }
func work(ctx context.Context, s *script) error              { return s.do(ctx, "fn") }

func (s *script) Rollback(ctx context.Context) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return s.do(ctx, "rollback")
}

func withTimeout() *retry.Standard {
	return retry.NewStandard(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
}

func TestTransactWith(t *testing.T) {
	const (
		once           = "begin fn commit"
		rolledBack     = "begin fn rollback"
		afterARollback = rolledBack + " " + once
	)
	connClosed, unknown := errors.New("conn closed"), retrysql.ErrCommitUnknown
	for _, tt := range []struct {
		step  string
		err   error
		steps string
		want  string // a key of the map below
	}{
		{"", nil, once, "nil"},
		{"begin", connClosed, "begin " + once, "nil"},
		{"begin", io.EOF, "begin " + once, "nil"},
		{"begin", errors.New("session is read-only"), "begin " + once, "nil"},
		{"fn", errors.New("session is read-only"), rolledBack, "same"},
		{"fn", io.EOF, rolledBack, "same"},
		{"begin", sqlError("28P01"), "begin", "same"},
		{"fn", fmt.Errorf("debit: %w", errors.New("invalid connection")), afterARollback, "nil"},
		{"fn", errors.Join(connClosed, io.EOF), afterARollback, "nil"},
		{"fn", sqlError("40P01"), afterARollback, "nil"},
		{"fn", errStall, afterARollback, "nil"},
		{"fn", errLate, afterARollback, "nil"},
		{"fn", errors.New("invalid connection string"), rolledBack, "same"},
		{"fn", sqlError("22P02"), rolledBack, "same"},
		{"fn", retry.Mark(connClosed, retry.Fatal), rolledBack, "fatal"},
		{"commit", sqlError("40001"), once + " " + once, "nil"},
		{"commit", sqlError("55P03"), once + " " + once, "nil"},
		{"commit", sqlError("25P03"), once + " " + once, "nil"},
		{"commit", sqlError("23505"), once, "same"},
		{"commit", errors.New("commit unexpectedly resulted in rollback"), once, "same"},
		{"commit", sqlError("40003"), once, "unknown"},
		{"commit", sqlError("57P01"), once, "unknown"},
		{"commit", sqlError("57014"), once, "unknown"},
		{"commit", driver.ErrBadConn, once, "unknown"},
		{"commit", connClosed, once, "unknown"},
		{"commit", errors.New("read: connection reset by peer"), once, "unknown"},
		{"commit", retry.Progress(io.EOF), once, "unknown"},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := &script{step: tt.step, err: tt.err}
			err := retrysql.TransactWith(t.Context(), withTimeout(), s.begin, work)
			saysUnknown := errors.Is(err, unknown) && err.Error() == unknown.Error()
			ok := map[string]bool{
				"nil":     err == nil,
				"same":    err == tt.err, //nolint:errorlint // it must not be wrapped
				"fatal":   errors.Is(err, tt.err) && retry.Classify(err) == retry.Fatal,
				"unknown": saysUnknown && errors.Is(err, tt.err),
			}[tt.want]
			if steps := strings.Join(s.steps, " "); !ok || steps != tt.steps {
				t.Errorf("%v in %s: got %v after %q, want %s after %q", tt.err, tt.step, err, steps, tt.want, tt.steps)
			}
		})
	}
}

func TestNoLoopRetriesAnUnknownCommit(t *testing.T) {
	eager := func(o *retry.StandardOptions) {
		o.AttemptTimeout, o.Classify = time.Second, func(error) retry.Class { return retry.Transient }
	}
	for _, tt := range []struct {
		reason string
		cause  error
		outer  *retry.Standard
		wrap   string
	}{
		{"a Classify that retries everything", driver.ErrBadConn, retry.NewStandard(eager), "pay: %w"},
		{"the outer loop's timeout", errStall, retry.NewStandard(eager), "pay: %w"},
		{"only the text is left", errors.New("read: connection reset by peer"), retry.NewStandard(), "pay: %v"},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := &script{step: "commit", err: tt.cause}
			_, err := retry.Do(t.Context(), tt.outer, func(ctx context.Context) (int, error) {
				return 0, fmt.Errorf(tt.wrap, retrysql.TransactWith(ctx, retry.NewStandard(eager), s.begin, work))
			})
			if len(s.steps) != 3 || !strings.HasSuffix(err.Error(), retrysql.ErrCommitUnknown.Error()) {
				t.Errorf("%s: %v after %v", tt.reason, err, s.steps)
			}
		})
	}
}

// A foreignError is from a driver that retry.Classify does not know.
type foreignError struct{ error }

func (e foreignError) Unwrap() error { return e.error }

func TestTheUsersClassifyAtCommit(t *testing.T) {
	driversErrorsAre := func(class retry.Class) func(error) retry.Class {
		return func(err error) retry.Class {
			if errors.As(err, new(foreignError)) {
				return class
			}
			return retry.Classify(err)
		}
	}
	conflicts, unheardOf := driversErrorsAre(retry.Conflict), errors.New("error 3960")
	for _, tt := range []struct {
		reason   string
		classify func(error) retry.Class
		cause    error
		retried  bool
	}{
		{"a conflict", conflicts, unheardOf, true},
		{"no Classify", nil, unheardOf, false},
		{"another class", driversErrorsAre(retry.Transient), unheardOf, false},
		{"a throttle", driversErrorsAre(retry.Throttle), unheardOf, false},
		{"every error is a conflict", func(error) retry.Class { return retry.Conflict }, unheardOf, false},
		{"a closed connection", conflicts, io.EOF, false},
		{"a reply that is cut off", conflicts, io.ErrUnexpectedEOF, false},
		{"a reset, by its text", conflicts, errors.New("read: connection reset by peer"), false},
		{"a network fault that is Fatal", conflicts, &net.OpError{Op: "remote error", Err: unheardOf}, false},
		{"a bad connection", conflicts, driver.ErrBadConn, false},
		{"a connection that is done", conflicts, sql.ErrConnDone, false},
		{"a lost connection, by its text", conflicts, errors.New("invalid connection"), false},
		{"a timeout", conflicts, os.ErrDeadlineExceeded, false},
		{"a cancellation", conflicts, context.Canceled, false},
		{"the driver's own word for AttemptTimeout", func(err error) retry.Class {
			if errors.Is(err, errGaveUp) {
				return retry.Conflict
			}
			return retry.Fatal
		}, errGaveUp, false},
		{"a server that does not know", conflicts, sqlError("40003"), false},
		{"a canceled statement", conflicts, sqlError("57014"), false},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := &script{step: "commit", err: foreignError{tt.cause}}
			r := withTimeout().With(func(o *retry.StandardOptions) { o.Classify = tt.classify })
			err := retrysql.TransactWith(t.Context(), r, s.begin, work)
			wantErr, wantSteps := retrysql.ErrCommitUnknown, 3
			if tt.retried {
				wantErr, wantSteps = nil, 6
			}
			if !errors.Is(err, wantErr) || len(s.steps) != wantSteps {
				t.Errorf("%s: %v after %v", tt.reason, err, s.steps)
			}
		})
	}
}

func TestAPanicRollsBack(t *testing.T) {
	s := &script{}
	defer func() {
		if got := recover(); got != "oops" || fmt.Sprint(s.steps) != "[begin rollback]" {
			t.Errorf("recovered %v after %v", got, s.steps)
		}
	}()
	_ = retrysql.TransactWith(t.Context(), withTimeout(), s.begin, func(context.Context, *script) error { panic("oops") })
}

func TestASilentRollbackIsNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, start := &script{step: "rollback", err: errStall}, time.Now()
		err := retrysql.TransactWith(t.Context(), retry.NewStandard(), s.begin, func(context.Context, *script) error { return io.EOF })
		if !errors.Is(err, io.EOF) || time.Since(start) != time.Second {
			t.Errorf("%v after %v", err, time.Since(start))
		}
	})
}
