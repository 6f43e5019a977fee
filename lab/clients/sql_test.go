//go:build unix

package clients

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	_ "github.com/mattn/go-sqlite3"
	_ "github.com/uptrace/bun/driver/pgdriver"
	_ "modernc.org/sqlite"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

// An execFunc runs a statement in a transaction.
type execFunc func(query string) error

// A transactFunc runs a function in a transaction, through retrysql.
type transactFunc func(context.Context, *retry.Standard, func(execFunc) error) error

// A pool is one driver's way to a database.
type pool struct {
	transact transactFunc
	inUse    func() int
	close    func()
}

func open(t *testing.T, driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	check(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func openPool(t *testing.T, driver, dsn string) pool {
	if driver == "pgxpool" {
		p, err := pgxpool.New(t.Context(), dsn)
		check(t, err)
		t.Cleanup(p.Close)
		return pool{func(ctx context.Context, r *retry.Standard, fn func(execFunc) error) error {
			return retrysql.TransactWith(ctx, r, p.Begin, func(ctx context.Context, tx pgx.Tx) error {
				return fn(func(query string) error { _, err := tx.Exec(ctx, query); return err })
			})
		}, func() int { return int(p.Stat().AcquiredConns()) }, p.Close}
	}
	if orm, ok := orms[driver]; ok {
		db := open(t, "pgx", dsn)
		return pool{orm(t, db), func() int { return db.Stats().InUse }, func() { _ = db.Close() }}
	}
	db := open(t, driver, dsn)
	return pool{func(ctx context.Context, r *retry.Standard, fn func(execFunc) error) error {
		return retrysql.Transact(ctx, r, db, nil, func(ctx context.Context, tx *sql.Tx) error {
			return fn(func(query string) error { _, err := tx.ExecContext(ctx, query); return err })
		})
	}, func() int { return db.Stats().InUse }, func() { _ = db.Close() }}
}

// A database has the table accounts, and a direct connection for the test's own use.
type database struct {
	*sql.DB
	addr string
	dsn  func(addr string) string
}

func newDatabase(t *testing.T, driver, addr string, dsn func(string) string) database {
	d := database{open(t, driver, dsn(addr)), addr, dsn}
	d.exec(t, "CREATE TABLE accounts (id int PRIMARY KEY, balance int)")
	return d
}

func (d database) exec(t *testing.T, query string) {
	t.Helper()
	_, err := d.ExecContext(t.Context(), query)
	check(t, err)
}

var lastAccount atomic.Int64

// newAccount adds an empty account, and returns the statement that adds 1 to it, and its balance.
func (d database) newAccount(t *testing.T) (increment string, balance func() int) {
	id := lastAccount.Add(1)
	d.exec(t, fmt.Sprintf("INSERT INTO accounts VALUES (%d, 0)", id))
	return fmt.Sprint("UPDATE accounts SET balance = balance + 1 WHERE id = ", id), func() (n int) {
		// This waits for the row's lock, so a transaction that was left open fails the test.
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		_, err := d.ExecContext(ctx, fmt.Sprint("UPDATE accounts SET balance = balance WHERE id = ", id))
		check(t, errors.Join(err, d.QueryRowContext(ctx, fmt.Sprint("SELECT balance FROM accounts WHERE id = ", id)).Scan(&n)))
		return n
	}
}

func TestPostgreSQL(t *testing.T) {
	t.Parallel()
	d := newDatabase(t, "pgx", testserver.NewPostgres(t).Addr, testserver.PostgresURL)
	d.exec(t, "CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
	for _, driver := range []string{"postgres", "pgx", "pgxpool"} {
		t.Run(driver, func(t *testing.T) {
			testFaults(t, d, driver, cutBefore, cutAfter, lateReply)
			testDeadlock(t, d, driver)
			testPanic(t, d, driver)
			testRefusedCommit(t, d, driver, "INSERT INTO deferred VALUES (1), (1)")
			testRefusedCommit(t, d, driver, "SELECT 1/0")
			testSlowStatement(t, d, driver, "SELECT pg_sleep(60)")
			testIdleSession(t, d, driver)
			testLockNotAvailable(t, d, driver)
			testIdleTransaction(t, d, driver)
			testNoPrimary(t, d, driver)
		})
	}
	t.Run("pgdriver", func(t *testing.T) {
		d.exec(t, "ALTER DATABASE postgres SET client_encoding = 'UTF8'") // it takes no other
		testFaults(t, d, "pg", cutBefore, cutAfter)                       // after a late handshake, this driver leaves its socket open
		testDeadlock(t, d, "pg")
		testRefusedCommit(t, d, "pg", "INSERT INTO deferred VALUES (1), (1)")
		testLockNotAvailable(t, d, "pg")
		testIdleTransaction(t, d, "pg")
	})
	for orm := range orms {
		t.Run(orm, func(t *testing.T) {
			testFaults(t, d, orm, cutBefore, cutAfter)
			testDeadlock(t, d, orm)
			testPanic(t, d, orm)
		})
	}
	t.Run("a busy row", func(t *testing.T) { testBusyRow(t, d) })
	t.Run("the recipe", func(t *testing.T) { testDatabaseRecipe(t, d) })
}

func TestMariaDB(t *testing.T) {
	t.Parallel()
	check(t, mysql.SetLogger(&mysql.NopLogger{}))
	d := newDatabase(t, "mysql", startMariaDB(t), func(addr string) string { return "root@tcp(" + addr + ")/bank" })
	testFaults(t, d, "mysql", cutBefore, cutAfter, lateReply)
	testDeadlock(t, d, "mysql")
	testPanic(t, d, "mysql")
	testSlowStatement(t, d, "mysql", "SELECT SLEEP(60)")
	testConn(t, d)
	testChangedSinceRead(t, d)

	_, err := d.ExecContext(t.Context(), "SELECT `connection reset`")
	expect(t, "an error that quotes a fault", err, retry.Fatal, 0)
	_, err = d.ExecContext(t.Context(), "KILL CONNECTION_ID()")
	expect(t, "a killed connection", err, retry.Transient, 0)
}

func startMariaDB(t *testing.T) (addr string) {
	const program = "/usr/sbin/mariadbd"
	if !testserver.Installed(program) {
		t.Skip("install Debian's package mariadb-server-core")
	}
	me, err := user.Current()
	check(t, err)
	dir, port := t.TempDir(), testserver.FreePort(t)
	cmd := exec.Command(program, "--no-defaults", "--datadir="+dir, "--socket="+filepath.Join(dir, "s"), "--user="+me.Username,
		"--bind-address=127.0.0.1", "--port="+port, "--skip-grant-tables", "--innodb-log-file-size=4M", "--innodb-flush-log-at-trx-commit=0")
	check(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	addr = "127.0.0.1:" + port
	db := open(t, "mysql", "root@tcp("+addr+")/")
	testserver.Eventually(t, "MariaDB to start", func() bool {
		_, err := db.ExecContext(t.Context(), "CREATE DATABASE bank")
		return err == nil
	})
	return addr
}

// testFaults spoils each message of a transaction in turn, from the handshake to COMMIT.
func testFaults(t *testing.T, d database, driver string, faults ...fault) {
	for _, f := range faults {
		r := retry.NewStandard(fast, func(o *retry.StandardOptions) {
			if f == lateReply {
				o.AttemptTimeout, o.MaxAttempts = lateBy/2, 20 // a busy machine makes more attempts late
			}
		})
		for nth, reachedCommit := 1, false; !reachedCommit; nth++ {
			increment, balance := d.newAccount(t)
			c := newCutter(t, d.addr, f, nth)
			p := openPool(t, driver, d.dsn(c.addr))
			err := p.transact(t.Context(), r, func(exec execFunc) error {
				if err := exec(increment); err != nil {
					return err
				}
				return exec(increment)
			})
			if reachedCommit = c.hitCommit.Load(); !c.hit() {
				t.Fatalf("%s: the transaction ended before message %d: %v", f, nth, err)
			}

			got, unknown := balance(), errors.Is(err, retrysql.ErrCommitUnknown)
			ok := err == nil && got == 2
			switch {
			case f == lateReply: // any commit may be late, and some drivers wait for it
				if unknown {
					neverSent := got == 0 && !reachedCommit
					ok = got == 2 || neverSent
				}
			case reachedCommit && f == cutBefore:
				ok = unknown && got == 0
			case reachedCommit:
				ok = unknown && got == 2
			}
			if !ok {
				t.Errorf("%s, message %d (COMMIT: %v): a balance of %d, and %v", f, nth, reachedCommit, got, err)
			}
			testserver.Eventually(t, "the connection to be given back", func() bool { return p.inUse() == 0 })
			p.close()
			testserver.Eventually(t, "the connections to close", func() bool { return c.open.Load() == 0 })
		}
	}
}

// countingConflicts returns a retryer that counts its retries of conflicts.
func countingConflicts(conflicts *atomic.Int64, onConflict func()) *retry.Standard {
	return retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts = 10
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Outcome == retry.Retrying && e.Class == retry.Conflict {
				conflicts.Add(1)
				onConflict()
			}
		}
	})
}

func testDeadlock(t *testing.T, d database, driver string) {
	var conflicts atomic.Int64
	p, r := openPool(t, driver, d.dsn(d.addr)), countingConflicts(&conflicts, func() {})
	incrementA, balanceA := d.newAccount(t)
	incrementB, balanceB := d.newAccount(t)
	var wg, bothLocked sync.WaitGroup
	bothLocked.Add(2)
	for first, second := range map[string]string{incrementA: incrementB, incrementB: incrementA} {
		meet := sync.OnceFunc(func() {
			bothLocked.Done()
			bothLocked.Wait()
		})
		wg.Go(func() {
			if err := p.transact(t.Context(), r, func(exec execFunc) error {
				err := exec(first)
				if meet(); err != nil {
					return err
				}
				return exec(second)
			}); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	wantBalance(t, balanceA, 2)
	wantBalance(t, balanceB, 2)
	if conflicts.Load() == 0 {
		t.Error("the deadlock was no conflict")
	}
}

func testPanic(t *testing.T, d database, driver string) {
	p := openPool(t, driver, d.dsn(d.addr))
	increment, balance := d.newAccount(t)
	defer func() {
		wantEqual(t, "the panic", recover(), "oops")
		wantEqual(t, "connections in use after a panic", p.inUse(), 0)
		wantBalance(t, balance, 0)
	}()
	_ = p.transact(t.Context(), retry.NewStandard(), func(exec execFunc) error {
		check(t, exec(increment))
		panic("oops")
	})
}

// testRefusedCommit runs a statement that makes the commit fail, and ignores its error.
func testRefusedCommit(t *testing.T, d database, driver, statement string) {
	increment, balance := d.newAccount(t)
	attempts := 0
	err := openPool(t, driver, d.dsn(d.addr)).transact(t.Context(), retry.NewStandard(), func(exec execFunc) error {
		attempts++
		defer func() { _ = exec(statement) }()
		return exec(increment)
	})
	if err == nil || errors.Is(err, retrysql.ErrCommitUnknown) {
		t.Errorf("%s: got %v, want the driver's error", statement, err)
	}
	wantEqual(t, statement+": attempts", attempts, 1)
	wantBalance(t, balance, 0)
}

// testSlowStatement lets the first attempt time out in statement.
func testSlowStatement(t *testing.T, d database, driver, statement string) {
	increment, balance := d.newAccount(t)
	r := retry.NewStandard(fast, func(o *retry.StandardOptions) { o.AttemptTimeout, o.MaxAttempts = 300*time.Millisecond, 20 })
	attempts := 0
	err := openPool(t, driver, d.dsn(d.addr)).transact(t.Context(), r, func(exec execFunc) error {
		if attempts++; attempts > 1 {
			return exec(increment)
		}
		return exec(statement)
	})
	if err != nil || attempts < 2 {
		t.Errorf("%s: %v after %d attempts", statement, err, attempts)
	}
	wantBalance(t, balance, 1)
}

// testIdleSession lets PostgreSQL close the pool's connection, sooner than the pool would check it.
func testIdleSession(t *testing.T, d database, driver string) {
	increment, balance := d.newAccount(t)
	p := openPool(t, driver, d.dsn(d.addr))
	check(t, p.transact(t.Context(), retry.NewStandard(), func(exec execFunc) error {
		return errors.Join(exec("SET application_name = 'idler'"), exec("SET idle_session_timeout = 1"))
	}))
	d.awaitEndOfSession(t, "idler")
	if err := p.transact(t.Context(), retry.NewStandard(fast), func(exec execFunc) error { return exec(increment) }); err != nil || balance() != 1 {
		t.Errorf("after an idle session: %v", err)
	}
}

// On one connection, MySQL's BEGIN would commit an attempt that is not rolled back yet.
func testConn(t *testing.T, d database) {
	conn, err := d.Conn(t.Context())
	check(t, err)
	defer func() { _ = conn.Close() }()
	increment, balance := d.newAccount(t)
	r := retry.NewStandard(fast, func(o *retry.StandardOptions) { o.AttemptTimeout = 300 * time.Millisecond })
	attempts := 0
	err = retrysql.Transact(t.Context(), r, conn, nil, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, increment)
		if attempts++; attempts == 1 {
			return retry.Mark(errors.New("again"), retry.Conflict)
		}
		<-ctx.Done()
		return err
	})
	if !errors.Is(err, context.DeadlineExceeded) || attempts != 2 {
		t.Errorf("a Conn: %v after %d attempts", err, attempts)
	}
	wantBalance(t, balance, 0)
}

func TestSQLite(t *testing.T) {
	for driver, options := range map[string]string{"sqlite3": "?_busy_timeout=0&_fk=1", "sqlite": "?_pragma=foreign_keys(1)"} {
		t.Run(driver, func(t *testing.T) {
			d := newDatabase(t, driver, filepath.Join(t.TempDir(), "bank.db"), func(path string) string { return path + options })
			d.exec(t, "CREATE TABLE deferred (id int REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)")
			testRefusedCommit(t, d, driver, "INSERT INTO deferred VALUES (-1)")
			testPanic(t, d, driver)

			// A writer makes a statement busy, and a reader makes the commit busy.
			for _, blocker := range []string{"UPDATE accounts SET balance = balance", "SELECT * FROM accounts"} {
				increment, balance := d.newAccount(t)
				other, err := d.BeginTx(t.Context(), nil)
				check(t, err)
				_, err = other.ExecContext(t.Context(), blocker)
				check(t, err)
				var conflicts atomic.Int64
				r := countingConflicts(&conflicts, func() { _ = other.Rollback() })
				err = openPool(t, driver, d.dsn(d.addr)).transact(t.Context(), r, func(exec execFunc) error { return exec(increment) })
				_ = other.Rollback()
				check(t, err)
				wantEqual(t, "conflicts beside "+strings.Fields(blocker)[0], conflicts.Load(), 1)
				wantBalance(t, balance, 1)
			}

			shared := open(t, driver, "file:"+d.addr+"?cache=shared")
			writer, err := shared.BeginTx(t.Context(), nil)
			check(t, err)
			defer writer.Rollback() //nolint:errcheck // it only holds a lock
			_, err = writer.ExecContext(t.Context(), "DELETE FROM accounts")
			check(t, err)
			if driver == "sqlite3" { // the other driver waits for the lock
				_, err = shared.ExecContext(t.Context(), "DELETE FROM accounts")
				expect(t, "a table that is locked in a shared cache", err, retry.Conflict, 0)
			}
		})
	}
}

func testDatabaseRecipe(t *testing.T, d database) {
	d.exec(t, "INSERT INTO accounts VALUES (0, 500)")
	for nth, balance := 1, 0; ; nth++ {
		c := newCutter(t, d.addr, cutAfter, nth)
		d.exec(t, "UPDATE accounts SET balance = 500 WHERE id = 0")
		db := open(t, "postgres", d.dsn(c.addr))
		err := debit(t.Context(), retry.NewStandard(fast), db, 0, 100)
		check(t, errors.Join(db.Close(), d.QueryRowContext(t.Context(), "SELECT balance FROM accounts WHERE id = 0").Scan(&balance)))
		if !c.hit() {
			t.Fatalf("the transaction ended before message %d: %v", nth, err)
		}
		wantEqual(t, fmt.Sprint("the balance after a cut at message ", nth), balance, 400)
		wantEqual(t, fmt.Sprint("ErrCommitUnknown after a cut at message ", nth), errors.Is(err, retrysql.ErrCommitUnknown), c.hitCommit.Load())
		if c.hitCommit.Load() {
			return
		}
	}
}
