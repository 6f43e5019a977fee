package retry_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/retryquota/retryquota/retry"
)

func TestATimeoutDoesNotMultiplyLoops(t *testing.T) {
	contextError := func(ctx context.Context) error { return ctx.Err() }
	ownError := func(context.Context) error { return errFatal }
	for _, tt := range []struct {
		reason  string
		latency time.Duration
		cutOff  func(context.Context) error
		want    int
	}{
		{"the inner loop has retried", 400 * ms, contextError, 3},
		{"it has, and its client hides the context's error", 400 * ms, ownError, 3},
		{"it has not, so the outer one retries", time.Hour, contextError, 3},
		{"it has not, and its client hides the context's error", time.Hour, ownError, 3},
	} {
		synctest.Test(t, func(t *testing.T) {
			outer := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
			inner, attempts := newRig(func(o *retry.StandardOptions) { o.Backoff = every(ms) }), 0
			_, err := retry.Do(t.Context(), outer.Standard, func(ctx context.Context) (int, error) {
				return retry.Do(ctx, inner.Standard, func(ctx context.Context) (int, error) {
					attempts++
					select {
					case <-time.After(tt.latency):
						return 0, errBusy
					case <-ctx.Done():
						return 0, tt.cutOff(ctx)
					}
				})
			})
			if attempts != tt.want || err == nil {
				t.Errorf("%s: %v after %d attempts, want %d", tt.reason, err, attempts, tt.want)
			}
		})
	}
}

func TestStreamContextOutlivesTheAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
		call := r.Begin(t.Context())
		ctx, cancel := call.StreamContext()
		defer cancel()
		<-ctx.Done()
		if again, _ := call.Next(nil); !again || !errors.Is(r.events[0].Err, context.DeadlineExceeded) {
			t.Fatalf("a stream that was cut off gave %+v", r.events)
		}

		ctx, cancel = call.StreamContext()
		_, err := call.Next(nil)
		time.Sleep(time.Hour)
		before := ctx.Err()
		cancel()
		if err != nil {
			t.Fatal(err)
		}
		if before != nil || ctx.Err() == nil {
			t.Errorf("the context's error is %v before cancel, and %v after", before, ctx.Err())
		}
	})
}

func TestWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outerCtx, outer := retry.Watch(t.Context())
		innerCtx, inner := retry.Watch(outerCtx)
		_, sibling := retry.Watch(outerCtx)
		r := newRig()
		_ = r.do(innerCtx, errBusy, nil)
		_ = r.do(innerCtx, errBusy, errFatal)
		call := r.Begin(innerCtx)
		_ = call.Final(errBusy)
		if inner() || outer() {
			t.Fatal("a success, a fatal error or a request that cannot be repeated counts as giving up")
		}
		_ = r.do(innerCtx, errBusy)
		if !inner() || !outer() {
			t.Errorf("a Watch above the call was not told: inner %v, outer %v", inner(), outer())
		}
		if sibling() {
			t.Error("a Watch beside the call was told")
		}
	})
}

func TestAttemptIsTheInnermostLoops(t *testing.T) {
	for name, option := range map[string]func(*options){
		"plain":          func(*options) {},
		"AttemptTimeout": func(o *options) { o.AttemptTimeout = time.Minute },
	} {
		r := retry.NewStandard(backoffOf(0), option)
		got := []int{retry.Attempt(t.Context())}
		_ = retry.Run(t.Context(), r, func(ctx context.Context) error {
			_ = retry.Run(ctx, r, func(ctx context.Context) error {
				got = append(got, -retry.Attempt(ctx))
				return nil
			})
			got = append(got, retry.Attempt(ctx))
			if retry.Attempt(ctx) == 2 {
				return retry.Progress(errBusy) // which restarts the count towards MaxAttempts, but not this one
			}
			return errBusy
		})
		if diff := cmp.Diff([]int{0, -1, 1, -1, 2, -1, 3, -1, 4}, got); diff != "" {
			t.Errorf("%s: -want +got:\n%s", name, diff)
		}
	}
}

func TestTookLeavesOutTheWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(1500*ms, cancel) // during the second backoff
		_ = retry.Run(ctx, r.Standard, func(ctx context.Context) error {
			time.Sleep(time.Duration(retry.Attempt(ctx)) * 10 * ms)
			return errBusy
		})
		var got []time.Duration
		for _, e := range r.events {
			got = append(got, e.Took)
		}
		if diff := cmp.Diff([]time.Duration{10 * ms, 20 * ms, 0}, got); diff != "" {
			t.Errorf("-want +got:\n%s", diff)
		}
	})
}

func TestTookBeginsWithWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig()
		call := r.Begin(t.Context())
		time.Sleep(time.Second)
		_ = call.Wait()
		time.Sleep(70 * ms)
		_ = call.Final(nil)
		if took := r.events[0].Took; took != 70*ms {
			t.Errorf("took %v", took)
		}
	})
}

func TestTheZeroReplayIsNever(t *testing.T) {
	var zero retry.Replay
	call := retry.NewStandard().Begin(t.Context())
	_, err := call.Decide(errThrottle, zero)
	wantStop(t, err, retry.NotReplayable)
}
