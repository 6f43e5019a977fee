//go:build unix

package clients

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-sql-driver/mysql"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

// Each test here makes a real server answer with one code, and checks that the write is applied once.

// A retryLog has the class and the error of each retry of one call.
type retryLog struct {
	classes []retry.Class
	errs    []error
}

// retryer returns a retryer that logs each retry, and then calls mend.
func (l *retryLog) retryer(mend func()) *retry.Standard {
	return retry.NewStandard(fast, func(o *retry.StandardOptions) {
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Outcome == retry.Retrying {
				l.classes, l.errs = append(l.classes, e.Class), append(l.errs, e.Err)
				mend()
			}
		}
	})
}

// wantOne checks that there was one retry, after an error of the class whose text includes text.
func (l *retryLog) wantOne(t *testing.T, class retry.Class, text string) {
	t.Helper()
	if len(l.errs) != 1 {
		t.Fatalf("retried after %v, want one retry", l.errs)
	}
	if l.classes[0] != class || !strings.Contains(l.errs[0].Error(), text) {
		t.Errorf("retried after %q as %v, want %q as %v", l.errs[0], l.classes[0], text, class)
	}
}

func wantBalance(t *testing.T, balance func() int, want int) {
	t.Helper()
	if got := balance(); got != want {
		t.Errorf("the balance is %d, want %d", got, want)
	}
}

func (d database) awaitEndOfSession(t *testing.T, application string) {
	testserver.Eventually(t, "the session to end", func() bool {
		var sessions int
		check(t, d.QueryRowContext(t.Context(), "SELECT count(*) FROM pg_stat_activity WHERE application_name = $1", application).Scan(&sessions))
		return sessions == 0
	})
}

// testLockNotAvailable meets PostgreSQL's 55P03.
func testLockNotAvailable(t *testing.T, d database, driver string) {
	increment, balance := d.newAccount(t)
	other, err := d.BeginTx(t.Context(), nil)
	check(t, err)
	_, err = other.ExecContext(t.Context(), increment)
	check(t, err)

	var log retryLog
	r := log.retryer(func() { _ = other.Rollback() })
	check(t, openPool(t, driver, d.dsn(d.addr)).transact(t.Context(), r, func(exec execFunc) error {
		if err := exec("SELECT FROM accounts FOR UPDATE NOWAIT"); err != nil {
			return err
		}
		return exec(increment)
	}))
	log.wantOne(t, retry.Conflict, "55P03")
	wantBalance(t, balance, 1)
}

// testIdleTransaction lets PostgreSQL end a session with 25P03, before a statement and before COMMIT.
func testIdleTransaction(t *testing.T, d database, driver string) {
	for _, next := range []string{"SELECT 1", "COMMIT"} {
		increment, balance := d.newAccount(t)
		var log retryLog
		err := openPool(t, driver, d.dsn(d.addr)).transact(t.Context(), log.retryer(func() {}), func(exec execFunc) error {
			check(t, exec(increment))
			if len(log.errs) > 0 {
				return nil
			}
			check(t, exec("SET application_name = 'dawdler'"))
			check(t, exec("SET idle_in_transaction_session_timeout = 1"))
			d.awaitEndOfSession(t, "dawdler")
			if next == "COMMIT" {
				return nil
			}
			return exec(next)
		})
		text := "25P03"
		if driver == "postgres" { // lib/pq hides the code of any error that ends the session
			text = "bad connection"
		}
		if driver == "postgres" && next == "COMMIT" {
			if !errors.Is(err, retrysql.ErrCommitUnknown) {
				t.Errorf("got %v, want ErrCommitUnknown", err)
			}
			wantBalance(t, balance, 0)
			continue
		}
		check(t, err)
		log.wantOne(t, retry.Transient, text)
		wantBalance(t, balance, 1)
	}
}

// testNoPrimary connects while the only server is read-only, as it is in the middle of a failover.
func testNoPrimary(t *testing.T, d database, driver string) {
	// d's own connection must stay writable, so the setting is for another role.
	d.exec(t, "DROP ROLE IF EXISTS failover")
	d.exec(t, "CREATE ROLE failover LOGIN SUPERUSER")
	for _, hosts := range []string{d.addr, d.addr + "," + d.addr} {
		increment, balance := d.newAccount(t)
		d.exec(t, "ALTER ROLE failover SET default_transaction_read_only = on")
		var log retryLog
		r := log.retryer(func() { d.exec(t, "ALTER ROLE failover RESET ALL") })
		dsn := fmt.Sprintf("postgres://failover@%s/postgres?sslmode=disable&target_session_attrs=read-write", hosts)
		if host, port, _ := strings.Cut(d.addr, ":"); hosts != d.addr { // lib/pq takes a list only in this form
			dsn = fmt.Sprintf("user=failover dbname=postgres host=%[1]s,%[1]s port=%s sslmode=disable target_session_attrs=read-write", host, port)
		}
		p := openPool(t, driver, dsn)
		check(t, p.transact(t.Context(), r, func(exec execFunc) error { return exec(increment) }))
		p.close()
		log.wantOne(t, retry.Transient, "only")
		wantBalance(t, balance, 1)
	}
}

// testChangedSinceRead meets MariaDB's 1020, for which innodb_snapshot_isolation is on by default since 11.6.2.
func testChangedSinceRead(t *testing.T, d database) {
	increment, balance := d.newAccount(t)
	var log retryLog
	p := openPool(t, "mysql", d.dsn(d.addr)+"?innodb_snapshot_isolation=ON")
	check(t, p.transact(t.Context(), log.retryer(func() {}), func(exec execFunc) error {
		check(t, exec("SELECT * FROM accounts"))
		if len(log.errs) == 0 {
			d.exec(t, increment) // another writer gets there first
		}
		return exec(increment)
	}))
	log.wantOne(t, retry.Conflict, "Error 1020")
	wantBalance(t, balance, 2)
}

// A refusingTx is a transaction whose first commit fails.
type refusingTx struct {
	err     error
	commits atomic.Int64
}

func (tx *refusingTx) Rollback(context.Context) error { return nil }

func (tx *refusingTx) Commit(context.Context) error {
	if tx.commits.Add(1) == 1 {
		return tx.err
	}
	return nil
}

// Other servers speak MySQL's protocol, with numbers of their own for a conflict at COMMIT.
func TestTheUsersClassifyAddsAMySQLNumber(t *testing.T) {
	r := retry.NewStandard(fast, func(o *retry.StandardOptions) {
		o.Classify = func(err error) retry.Class {
			if errors.As(err, new(*mysql.MySQLError)) {
				return retry.Conflict
			}
			return retry.Classify(err)
		}
	})
	general, network := [5]byte([]byte("HY000")), [5]byte([]byte("08S01"))
	for cause, want := range map[*mysql.MySQLError]error{
		{Number: 9007, SQLState: general}: nil,
		{Number: 1180, SQLState: general}: retrysql.ErrCommitUnknown,
		{Number: 2013, SQLState: general}: retrysql.ErrCommitUnknown,
		{Number: 1158, SQLState: network}: retrysql.ErrCommitUnknown,
	} {
		tx := &refusingTx{err: cause}
		err := retrysql.TransactWith(t.Context(), r,
			func(context.Context) (*refusingTx, error) { return tx, nil },
			func(context.Context, *refusingTx) error { return nil })
		if !errors.Is(err, want) {
			t.Errorf("%v: got %v, want %v", cause, err, want)
		}
	}
}
