//go:build unix

package clients

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/jmoiron/sqlx"
	"github.com/uptrace/bun"
	"github.com/uptrace/bun/dialect/pgdialect"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

// An ormTx is the recipe: the transaction of GORM, sqlx or bun as a retrysql.Tx.
type ormTx[T any] struct {
	orm T
	end driver.Tx
}

func (tx ormTx[T]) Commit(context.Context) error   { return tx.end.Commit() }
func (tx ormTx[T]) Rollback(context.Context) error { return tx.end.Rollback() }

// Each of these returns the begin that retrysql.TransactWith takes.

func beginGORM(db *gorm.DB) func(context.Context) (ormTx[*gorm.DB], error) {
	return func(ctx context.Context) (ormTx[*gorm.DB], error) {
		tx := db.WithContext(ctx).Begin()
		end, _ := tx.Statement.ConnPool.(driver.Tx) // it is one unless Begin failed
		return ormTx[*gorm.DB]{tx, end}, tx.Error
	}
}

func beginSqlx(db *sqlx.DB) func(context.Context) (ormTx[*sqlx.Tx], error) {
	return func(ctx context.Context) (ormTx[*sqlx.Tx], error) {
		tx, err := db.BeginTxx(ctx, nil)
		return ormTx[*sqlx.Tx]{tx, tx}, err
	}
}

func beginBun(db *bun.DB) func(context.Context) (ormTx[bun.Tx], error) {
	return func(ctx context.Context) (ormTx[bun.Tx], error) {
		tx, err := db.BeginTx(ctx, nil)
		return ormTx[bun.Tx]{tx, tx}, err
	}
}

// orms each make a pool's transact from a PostgreSQL database.
var orms = map[string]func(*testing.T, *sql.DB) transactFunc{
	"gorm": func(t *testing.T, db *sql.DB) transactFunc {
		orm, err := gorm.Open(postgres.New(postgres.Config{Conn: db}), &gorm.Config{DisableAutomaticPing: true, Logger: logger.Discard})
		check(t, err)
		return transactWith(beginGORM(orm), func(_ context.Context, tx *gorm.DB, query string) error { return tx.Exec(query).Error })
	},
	"sqlx": func(_ *testing.T, db *sql.DB) transactFunc {
		return transactWith(beginSqlx(sqlx.NewDb(db, "pgx")), func(ctx context.Context, tx *sqlx.Tx, query string) error {
			_, err := tx.ExecContext(ctx, query)
			return err
		})
	},
	"bun": func(_ *testing.T, db *sql.DB) transactFunc {
		return transactWith(beginBun(bun.NewDB(db, pgdialect.New())), func(ctx context.Context, tx bun.Tx, query string) error {
			_, err := tx.ExecContext(ctx, query)
			return err
		})
	},
}

func transactWith[T any](begin func(context.Context) (ormTx[T], error), exec func(context.Context, T, string) error) transactFunc {
	return func(ctx context.Context, r *retry.Standard, fn func(execFunc) error) error {
		return retrysql.TransactWith(ctx, r, begin, func(ctx context.Context, tx ormTx[T]) error {
			return fn(func(query string) error { return exec(ctx, tx.orm, query) })
		})
	}
}

// testBusyRow has 32 workers read one row, and then all update it.
func testBusyRow(t *testing.T, d database) {
	const workers = 32
	p := openPool(t, "gorm", d.dsn(d.addr))
	increment, balance := d.newAccount(t)
	r := retry.NewStandard(func(o *retry.StandardOptions) { o.MaxAttempts, o.MaxBackoff = 50, 100*time.Millisecond })

	var wg, allHaveRead sync.WaitGroup
	allHaveRead.Add(workers)
	for range workers {
		meet := sync.OnceFunc(func() {
			allHaveRead.Done()
			allHaveRead.Wait()
		})
		wg.Go(func() {
			err := p.transact(t.Context(), r, func(exec execFunc) error {
				err := errors.Join(exec("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"), exec("SELECT FROM accounts"))
				meet()
				if err != nil {
					return err
				}
				return exec(increment)
			})
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	wantBalance(t, balance, workers)
}
