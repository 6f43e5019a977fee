// Package retrysql retries database transactions, and never commits one twice.
//
// A transaction inside [retry.Do] is applied twice if the reply to its COMMIT is lost. [Transact]
// and [TransactWith] know how far an attempt has come. They start again after a conflict, or a
// failure before the commit. A commit that may have happened ends the call with [ErrCommitUnknown].
//
// The package imports no driver. [retry.Classify] lists those whose errors are known. For another,
// set the retryer's Classify. At COMMIT only its [retry.Conflict] is believed, and only for an error
// that shows no network fault, timeout or ended context. A Classify that calls every error a Conflict
// is not believed there.
//
// # Failovers and deadlines
//
// With target_session_attrs=read-write, a moment in which pgx or lib/pq finds no primary is retried.
// A pool keeps its connections to a primary that was demoted until they expire, so limit their lifetime.
//
// lib/pq and go-sql-driver/mysql keep waiting for the reply to COMMIT after the context has ended,
// so a deadline does not bound a commit to a server that is silent.
package retrysql

import (
	"context"
	"database/sql"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A DB is a *sql.DB or a *sql.Conn.
type DB interface {
	BeginTx(context.Context, *sql.TxOptions) (*sql.Tx, error)
}

// A Tx is a driver's own transaction, such as a pgx.Tx.
type Tx interface {
	Commit(context.Context) error
	Rollback(context.Context) error
}

// Transact runs fn in a transaction, and commits that if fn returns nil. After a conflict, or a
// failure before the commit, it runs fn again in a new transaction, as r allows. opts may be nil.
//
// Every path ends the transaction, a panic included; fn must not. Since fn may run several times,
// it should change nothing but the database, and variables that are read only after a nil error.
//
// A commit that the database refuses, as for a violated constraint, returns the driver's error.
// One that may have happened returns [ErrCommitUnknown]. Other errors are as from [retry.Do].
//
// A *sql.Conn is a single connection, so a call on one does not outlast a broken connection or
// an AttemptTimeout.
func Transact(ctx context.Context, r *retry.Standard, db DB, opts *sql.TxOptions, fn func(context.Context, *sql.Tx) error) error {
	begin := func(ctx context.Context) (sqlTx, error) {
		tx, err := db.BeginTx(ctx, opts)
		return sqlTx{tx}, err
	}
	_, isConn := db.(interface{ Raw(func(any) error) error })
	return retry.Run(ctx, r, func(ctx context.Context) error {
		err := attempt(ctx, r, begin, func(ctx context.Context, tx sqlTx) error { return fn(ctx, tx.Tx) })
		if isConn && ctx.Err() != nil {
			// database/sql is rolling back in a goroutine that cannot be waited for. A BEGIN could
			// overtake that, and on MySQL it would commit this attempt's work.
			return retry.Mark(err, retry.Fatal)
		}
		return err
	})
}

// TransactWith is [Transact] for a driver's own transactions, as in
// TransactWith(ctx, r, pool.Begin, fn) for pgx.
func TransactWith[T Tx](ctx context.Context, r *retry.Standard, begin func(context.Context) (T, error), fn func(context.Context, T) error) error {
	return retry.Run(ctx, r, func(ctx context.Context) error { return attempt(ctx, r, begin, fn) })
}

// attempt runs one transaction. Its error is retryable only if nothing was committed.
func attempt[T Tx](ctx context.Context, r *retry.Standard, begin func(context.Context) (T, error), fn func(context.Context, T) error) (err error) {
	tx, err := begin(ctx)
	if err != nil {
		return ofBegin(err)
	}
	committing := false
	defer func() {
		if !committing {
			err = beforeCommit(err, rollBack(ctx, tx))
		}
	}()
	if err := fn(ctx, tx); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err // from Commit, the same error would not tell whether COMMIT was sent
	}
	committing = true
	if err := tx.Commit(ctx); err != nil {
		return ofCommit(ctx, r, err)
	}
	return nil
}

// rollBack ends tx even if ctx has ended, but does not wait long for a server that is silent.
// A driver that fails at this drops the connection, to the same effect.
func rollBack(ctx context.Context, tx Tx) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	return tx.Rollback(ctx)
}

// A sqlTx is a *sql.Tx as a [Tx]. It keeps the context with which it began.
type sqlTx struct{ *sql.Tx }

func (tx sqlTx) Commit(context.Context) error   { return tx.Tx.Commit() }
func (tx sqlTx) Rollback(context.Context) error { return tx.Tx.Rollback() }
