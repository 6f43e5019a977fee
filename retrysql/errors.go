package retrysql

import (
	"errors"
	"fmt"
	"regexp"

	"github.com/retryquota/retryquota/internal/classify"
	"github.com/retryquota/retryquota/retry"
)

// ErrCommitUnknown means that a commit may have happened: the connection broke, or time ran out,
// before the database had answered. Only the data can tell. Test for it with errors.Is.
//
// The error is marked [retry.Fatal], so an outer loop does not retry it either. It wraps the
// driver's error, but does not quote it, since a loop might retry it by that text.
var ErrCommitUnknown = errors.New("retrysql: the commit was not confirmed, and may or may not have happened")

type commitUnknown struct{ cause error }

func (commitUnknown) Error() string     { return ErrCommitUnknown.Error() }
func (e commitUnknown) Unwrap() []error { return []error{ErrCommitUnknown, e.cause} }

// Drivers give these errors no type or method of their own.
var (
	// pgx and lib/pq, when asked to commit after a statement has failed.
	rolledBack = regexp.MustCompile(`(?i)(commit unexpectedly resulted in rollback|could not complete operation in a failed transaction)$`)

	// pgx and go-sql-driver/mysql. Since a lost COMMIT gives these too, retry.Classify leaves them Fatal.
	connectionLost = regexp.MustCompile(`(?m)(^|: )(conn closed|invalid connection)$`)
)

// ofCommit returns a commit's error unchanged if it shows a rollback.
func ofCommit(err error) error {
	facts := classify.Examine(err, nil)
	refused := facts.Class == classify.Fatal && (facts.Answer == classify.BlamesRequest || rolledBack.MatchString(fmt.Sprint(err)))
	if refused || facts.Class == classify.Conflict {
		return err
	}
	return retry.Mark(commitUnknown{err}, retry.Fatal)
}

// beforeCommit makes a lost connection retryable, now that it cannot have carried a commit.
func beforeCommit(err error) error {
	if connectionLost.MatchString(fmt.Sprint(err)) && classify.Examine(err, nil).Answer == classify.NoAnswer {
		return connectionError{err}
	}
	return err
}

// A connectionError is not marked, so that fn's own mark and the user's Classify have a say.
type connectionError struct{ error }

func (e connectionError) Unwrap() error       { return e.error }
func (connectionError) ConnectionError() bool { return true }
