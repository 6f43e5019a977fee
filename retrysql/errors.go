package retrysql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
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
	failedTransaction = regexp.MustCompile(`(?i)(commit unexpectedly resulted in rollback|could not complete operation in a failed transaction)$`)

	// pgx and go-sql-driver/mysql. Since a lost COMMIT gives these too, retry.Classify leaves them Fatal.
	connectionLost = regexp.MustCompile(`(?m)(^|: )(conn closed|invalid connection)$`)

	// pgx and lib/pq, when target_session_attrs asks for a primary and a server is none, as in a failover.
	noPrimary = regexp.MustCompile(`(?m)(^|: )(read only connection|session is read-only|server is in (hot )?standby mode)$`)
)

// ofBegin returns the error of an attempt that could not begin its transaction.
func ofBegin(err error) error {
	lost := errors.Is(err, io.EOF) || saysConnectionLost(err) // an io.EOF here is a handshake that was cut off
	if lost || noPrimary.MatchString(fmt.Sprint(err)) {
		return connectionError{err}
	}
	return err
}

// beforeCommit returns the error of an attempt that failed with err, and whose rollback returned
// rollbackErr. A lost connection becomes retryable, since it cannot have carried a commit.
func beforeCommit(err, rollbackErr error) error {
	// bun's pgdriver reports a closed connection as io.EOF, but fn may also have come to the end of a file.
	closed := errors.Is(err, io.EOF) && errors.Is(rollbackErr, driver.ErrBadConn)
	if closed || saysConnectionLost(err) {
		return connectionError{err}
	}
	return err
}

// saysConnectionLost reports whether err has a driver's words for a lost connection. A server's
// answer does not count, since it may quote anything.
func saysConnectionLost(err error) bool {
	return connectionLost.MatchString(fmt.Sprint(err)) && classify.Examine(err, nil).Answer == classify.NoAnswer
}

// ofCommit returns a commit's error unchanged if it shows that nothing was committed. Any other
// becomes ErrCommitUnknown.
func ofCommit(ctx context.Context, r *retry.Standard, err error) error {
	if showsRollback(err) || isUsersConflict(ctx, r, err) {
		return err
	}
	return retry.Mark(commitUnknown{err}, retry.Fatal)
}

// showsRollback reports whether a commit's error is known to mean that nothing was committed.
func showsRollback(err error) bool {
	switch facts := classify.Examine(err, nil); facts.Class {
	case classify.Conflict:
		return true
	case classify.Fatal:
		return facts.Answer == classify.BlamesRequest || failedTransaction.MatchString(fmt.Sprint(err))
	default:
		return classify.RolledBack(err)
	}
}

// isUsersConflict reports whether r's Classify knows a commit's error for a conflict, and can be
// believed. It is not asked about anything that may be a lost reply.
func isUsersConflict(ctx context.Context, r *retry.Standard, err error) bool {
	if ctx.Err() != nil || !classify.Unrecognized(err) {
		return false
	}
	if errors.Is(err, sql.ErrConnDone) || connectionLost.MatchString(fmt.Sprint(err)) {
		return false
	}
	var usersClassify func(error) retry.Class
	r.With(func(o *retry.StandardOptions) { usersClassify = o.Classify })

	// A Classify that takes every error for a conflict would say the same of this driver's word
	// for a lost connection. It gives itself away on an error that is certainly no conflict.
	return usersClassify(err) == retry.Conflict && usersClassify(ErrCommitUnknown) != retry.Conflict
}

// A connectionError is not marked, so that fn's own mark and the user's Classify have a say.
type connectionError struct{ error }

func (e connectionError) Unwrap() error       { return e.error }
func (connectionError) ConnectionError() bool { return true }
