package retrysql_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

func ExampleTransact() {
	db, err := sql.Open("pgx", "postgres://127.0.0.1/bank")
	if err != nil {
		log.Fatal(err)
	}
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 10 }) // for busy rows

	serializable := &sql.TxOptions{Isolation: sql.LevelSerializable}
	err = retrysql.Transact(context.Background(), r, db, serializable, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE accounts SET balance = balance - 100 WHERE id = 1")
		return err
	})
	if errors.Is(err, retrysql.ErrCommitUnknown) {
		log.Print("check the account before you debit it again")
	}
}

// A cutTx is a transaction whose connection breaks during the commit.
type cutTx struct{}

func (cutTx) Commit(context.Context) error   { return io.ErrUnexpectedEOF }
func (cutTx) Rollback(context.Context) error { return nil }

func ExampleTransactWith() {
	begin := func(context.Context) (cutTx, error) { return cutTx{}, nil } // with pgx, pass pool.Begin
	err := retrysql.TransactWith(context.Background(), retry.NewStandard(), begin, func(context.Context, cutTx) error {
		fmt.Println("debited")
		return nil
	})
	fmt.Println(err)
	// Output:
	// debited
	// retrysql: the commit was not confirmed, and may or may not have happened
}
