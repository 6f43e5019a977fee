package postgres

import (
	"context"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

// deposit adds to an account, and returns its new balance.
func deposit(ctx context.Context, r *retry.Standard, pool *pgxpool.Pool, account, amount int) (balance int, err error) {
	begin := func(ctx context.Context) (pgx.Tx, error) {
		return pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.Serializable})
	}
	err = retrysql.TransactWith(ctx, r, begin, func(ctx context.Context, tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, "SELECT balance FROM accounts WHERE id = $1", account).Scan(&balance); err != nil {
			return err
		}
		balance += amount
		_, err := tx.Exec(ctx, "UPDATE accounts SET balance = $2 WHERE id = $1", account, balance)
		return err
	})
	return balance, err
}

// A transaction that cannot be serialized is a Conflict, whose retries are free.
func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://127.0.0.1/bank")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts = 10 })
	log.Println(deposit(ctx, r, pool, 1, 100))
}
