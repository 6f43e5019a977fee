package clients

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/openai/openai-go/v3/option"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/retrysql"
)

// These are recipes of docs/recipes.md. TestPostgreSQL runs debit.

func debit(ctx context.Context, r *retry.Standard, db *sql.DB, account, amount int) error {
	err := retrysql.Transact(ctx, r, db, nil, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE accounts SET balance = balance - $1 WHERE id = $2", amount, account)
		return err
	})
	if errors.Is(err, retrysql.ErrCommitUnknown) {
		return fmt.Errorf("check account %d before you debit it again: %w", account, err)
	}
	return err
}

func TestLLMRecipe(t *testing.T) {
	a := newAPI(t, 529)
	base := a.Client().Transport

	transport := retryhttp.NewTransport(base, func(o *retryhttp.Options) {
		o.Idempotent = func(*http.Request) bool { return true }
	})
	opts := []option.RequestOption{option.WithHTTPClient(&http.Client{Transport: transport}), option.WithMaxRetries(0)}

	if err := callOpenAI(t.Context(), http.MethodPost, a.URL, opts...); err == nil || a.requests.Load() != 3 {
		t.Errorf("%v after %d requests", err, a.requests.Load())
	}
}

func newPatientRetryer() *retry.Standard {
	patient := retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts, o.RateLimiter = math.MaxInt, ratelimit.None
		o.BaseDelay, o.MaxBackoff = time.Second, 10*time.Second
	})
	return patient
}

func poll(ctx context.Context, patient *retry.Standard, isDone func(context.Context) (bool, error)) error {
	err := retry.Run(ctx, patient, func(ctx context.Context) error {
		done, err := isDone(ctx)
		if err == nil && !done {
			return retry.Mark(errors.New("the job is still running"), retry.Conflict)
		}
		return err
	})
	return err
}

func reconnect(ctx context.Context, patient *retry.Standard, subscribe func(context.Context) (int, error)) error {
	err := retry.Run(ctx, patient, func(ctx context.Context) error {
		received, err := subscribe(ctx) // returns when the connection breaks
		switch {
		case received > 0:
			return retry.Progress(err)
		case errors.Is(err, io.EOF): // closed before the first message
			return retry.Mark(err, retry.Transient)
		}
		return err
	})
	return err
}

func TestTenLoopsLastUntilTheirDeadline(t *testing.T) {
	const deadline, maxBackoff = 10 * time.Minute, 10 * time.Second
	refused := fmt.Errorf("dial: connect: %w", syscall.ECONNREFUSED)
	for name, loop := range map[string]func(ctx context.Context, r *retry.Standard, attempted func()) error{
		"a job that never ends": func(ctx context.Context, r *retry.Standard, attempted func()) error {
			return poll(ctx, r, func(context.Context) (bool, error) { attempted(); return false, nil })
		},
		"polling in an outage": func(ctx context.Context, r *retry.Standard, attempted func()) error {
			return poll(ctx, r, func(context.Context) (bool, error) { attempted(); return false, refused })
		},
		"reconnecting in an outage": func(ctx context.Context, r *retry.Standard, attempted func()) error {
			return reconnect(ctx, r, func(context.Context) (int, error) { attempted(); return 0, refused })
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), deadline)
			defer cancel()
			r, start := newPatientRetryer(), time.Now()
			var wg sync.WaitGroup
			for range 10 {
				wg.Go(func() {
					attempts := 0
					err := loop(ctx, r, func() { attempts++ })
					if !errors.Is(err, context.DeadlineExceeded) || time.Since(start) < deadline-maxBackoff {
						t.Errorf("%s: after %v: %v", name, time.Since(start), err)
					}
					if attempts < 80 || attempts > 180 {
						t.Errorf("%s: %d attempts, want about 120", name, attempts)
					}
				})
			}
			wg.Wait()
		})
	}
}

func TestPollingEndsWithTheJob(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		err := poll(t.Context(), newPatientRetryer(), func(context.Context) (bool, error) { return time.Since(start) > time.Hour, nil })
		if took := time.Since(start); err != nil || took > time.Hour+10*time.Second {
			t.Errorf("%v after %v", err, took)
		}
	})
}

func TestASubscriptionThatWorkedReconnectsSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, sessions := time.Now(), 0
		err := reconnect(t.Context(), newPatientRetryer(), func(context.Context) (int, error) {
			if sessions++; sessions > 100 {
				return 0, nil
			}
			return 1, io.EOF
		})
		check(t, err)
		wantEqual(t, "sessions", sessions, 101)
		if took := time.Since(start); took > 100*time.Second {
			t.Errorf("took %v, which is more than a first backoff for each", took)
		}
	})
}

// go-redis reports a closed connection as io.EOF, which alone is Fatal.
func TestAQuietSubscriptionReconnects(t *testing.T) {
	client, sessions := redisClient(t, testserver.Redis(t, "redis-server")), 0
	err := reconnect(t.Context(), newPatientRetryer().With(fast), func(ctx context.Context) (int, error) {
		if sessions++; sessions > 1 {
			return 0, nil
		}
		subscription := client.Subscribe(ctx, "news")
		defer func() { _ = subscription.Close() }()
		_, err := subscription.Receive(ctx)
		check(t, errors.Join(err, client.ClientKillByFilter(ctx, "TYPE", "pubsub").Err()))
		_, err = subscription.ReceiveMessage(ctx)
		return 0, err
	})
	if err != nil || sessions != 2 {
		t.Errorf("%v after %d sessions", err, sessions)
	}
}

func TestClassifyRecipe(t *testing.T) {
	r := retry.NewStandard(func(o *retry.StandardOptions) {
		o.Classify = func(err error) retry.Class {
			switch {
			case errors.Is(err, memcache.ErrCASConflict):
				return retry.Conflict
			case errors.Is(err, io.EOF): // a closed connection, in go-redis too
				return retry.Transient
			}
			return retry.Classify(err)
		}
	})

	proxy := testserver.NewProxy(t, testserver.Memcached(t).Addr)
	client := memcache.New(proxy.Addr)
	client.Timeout = time.Minute
	check(t, client.Set(&memcache.Item{Key: "n", Value: []byte("0")}))
	proxy.CutReplies.Store(1)
	attempts := 0
	err := retry.Run(t.Context(), r, func(context.Context) error {
		attempts++
		item, err := client.Get("n")
		if err != nil {
			return err
		}
		if attempts == 2 {
			check(t, client.Set(item)) // another writer gets there first
		}
		item.Value = []byte(strconv.Itoa(attempts))
		return client.CompareAndSwap(item)
	})
	if err != nil || attempts != 3 {
		t.Errorf("%v after %d attempts", err, attempts)
	}
}
