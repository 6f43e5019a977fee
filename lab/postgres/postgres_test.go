//go:build unix

package postgres

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrysql"
)

func TestPostgreSQL(t *testing.T) {
	s := testserver.NewPostgres(t)
	pool, err := pgxpool.New(t.Context(), testserver.PostgresURL(s.Addr)+"&pool_max_conns=16")
	check(t, err)
	defer pool.Close()
	_, err = pool.Exec(t.Context(), "CREATE TABLE accounts (id int PRIMARY KEY, balance int); INSERT INTO accounts SELECT generate_series(0, 7), 0")
	check(t, err)

	t.Run("serialization failures", func(t *testing.T) { testSerializationFailures(t, pool) })
	t.Run("a deadlock", func(t *testing.T) { testDeadlock(t, pool) })
	t.Run("invalid input", func(t *testing.T) { testInvalidInput(t, pool) })
	testRestart(t, s, pool)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// A tally is a retryer that counts its retries by their class.
type tally struct {
	*retry.Standard
	quota   *ratelimit.TokenRateLimit
	retries [retry.Conflict + 1]atomic.Int64
}

func newTally(maxAttempts int) *tally {
	r := &tally{quota: ratelimit.NewTokenRateLimit(500)}
	r.Standard = retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.MaxAttempts, o.BaseDelay = r.quota, maxAttempts, 5*time.Millisecond
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Outcome == retry.Retrying {
				r.retries[e.Class].Add(1)
			}
		}
	})
	return r
}

func testSerializationFailures(t *testing.T, pool *pgxpool.Pool) {
	const workers, each, rows = 16, 50, 8
	r := newTally(10)
	var (
		wg        sync.WaitGroup
		committed atomic.Int64
	)
	for worker := range workers {
		wg.Go(func() {
			for i := range each {
				_, err := deposit(t.Context(), r.Standard, pool, (worker+i)%rows, 1)
				if err == nil {
					committed.Add(1)
				} else if stop, ok := errors.AsType[*retry.Error](err); !ok || stop.Reason != retry.AttemptsSpent {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()

	var sum int64
	check(t, pool.QueryRow(t.Context(), "SELECT sum(balance) FROM accounts").Scan(&sum))
	conflicts := r.retries[retry.Conflict].Load()
	t.Logf("%d of %d committed, after %d conflicts", committed.Load(), workers*each, conflicts)
	wantEqual(t, "the sum of the balances", sum, committed.Load())
	wantEqual(t, "tokens", r.quota.Remaining(), 500)
	if sum < workers*each*95/100 {
		t.Error("too few were committed")
	}
	if conflicts == 0 {
		t.Error("there was no conflict")
	}
}

func testDeadlock(t *testing.T, pool *pgxpool.Pool) {
	r := newTally(10)
	var wg, bothLocked sync.WaitGroup
	bothLocked.Add(2)
	for first := range 2 {
		meet := sync.OnceFunc(func() {
			bothLocked.Done()
			bothLocked.Wait()
		})
		wg.Go(func() {
			err := retrysql.TransactWith(t.Context(), r.Standard, pool.Begin, func(ctx context.Context, tx pgx.Tx) error {
				const lock = "SELECT FROM accounts WHERE id = $1 FOR UPDATE"
				_, firstErr := tx.Exec(ctx, lock, first)
				meet()
				_, secondErr := tx.Exec(ctx, lock, 1-first)
				return errors.Join(firstErr, secondErr)
			})
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if n := r.retries[retry.Conflict].Load(); n == 0 || r.quota.Remaining() != 500 {
		t.Errorf("%d conflicts left %d tokens", n, r.quota.Remaining())
	}
}

// The server's message quotes the input, which here reads like a network fault.
func testInvalidInput(t *testing.T, pool *pgxpool.Pool) {
	r, attempts := newTally(3), 0
	_, _ = r.quota.GetToken(t.Context(), 100)
	_, err := retry.Do(t.Context(), r.Standard, func(ctx context.Context) (pgconn.CommandTag, error) {
		attempts++
		return pool.Exec(ctx, "SELECT 'connection reset by peer'::int")
	})
	if answer, ok := errors.AsType[*pgconn.PgError](err); !ok || answer.Code != "22P02" {
		t.Errorf("got %v, want 22P02", err)
	}
	wantEqual(t, "attempts", attempts, 1)
	wantEqual(t, "tokens", r.quota.Remaining(), 401)
}

// Workers query in a loop while the server is stopped, and started half a second later.
func testRestart(t *testing.T, s *testserver.Postgres, pool *pgxpool.Pool) {
	type result struct{ lost, held atomic.Int64 }
	var holding, notHolding result
	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()
	// A busy machine may take longer than the default MaxHold to start the server.
	for maxHold, got := range map[time.Duration]*result{20 * time.Second: &holding, 0: &notHolding} {
		r := retry.NewStandard(func(o *retry.StandardOptions) {
			o.MaxHold, o.MaxAttempts = maxHold, 4
			o.Observe = func(_ context.Context, e retry.Event) {
				if e.Held > 0 && e.Outcome == retry.Succeeded {
					got.held.Add(1)
				}
			}
		})
		for range 16 {
			wg.Go(func() {
				for ctx.Err() == nil {
					_, err := retry.Do(t.Context(), r, func(ctx context.Context) (pgconn.CommandTag, error) {
						return pool.Exec(ctx, "SELECT pg_sleep(0.01)")
					})
					if err == nil {
						continue
					}
					got.lost.Add(1)
					if !errors.As(err, new(*retry.Error)) {
						t.Errorf("a restart's error was taken for fatal: %v", err)
						return
					}
				}
			})
		}
	}
	time.Sleep(200 * time.Millisecond)
	s.Stop()
	time.Sleep(500 * time.Millisecond)
	s.Start()
	stop()
	wg.Wait()
	t.Logf("a restart lost %d calls, and %d without holding", holding.lost.Load(), notHolding.lost.Load())
	if holding.held.Load() == 0 || holding.lost.Load()*10 > notHolding.lost.Load() {
		t.Errorf("%d calls succeeded after a hold", holding.held.Load())
	}
}
