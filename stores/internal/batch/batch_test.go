package batch

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/guard"
)

// A doubler is a queue whose flights take a second, unless a job is one of these.
const (
	hangs  = -1
	panics = -2
)

type doubler struct {
	Queue[string, int, int]
	log     sync.Mutex
	flights []string
}

func newDoubler(t *testing.T) *doubler {
	d := new(doubler)
	d.MaxKeys = 2
	d.Send = func(_ context.Context, groups []*Group[string, int, int]) {
		var flight string
		for _, g := range groups {
			flight += fmt.Sprint(g.Key, g.Jobs)
			for _, job := range g.Jobs {
				g.Results = append(g.Results, 2*job)
			}
		}
		d.log.Lock()
		d.flights = append(d.flights, flight)
		d.log.Unlock()
		switch time.Sleep(time.Second); groups[0].Jobs[0] {
		case hangs:
			<-t.Context().Done()
		case panics:
			panic("boom")
		}
	}
	return d
}

// start submits a job, and returns where its outcome will be.
func (d *doubler) start(ctx context.Context, key string, job int) <-chan string {
	outcome := make(chan string, 1)
	go func() { outcome <- fmt.Sprint(d.Do(ctx, key, job)) }()
	synctest.Wait()
	return outcome
}

func TestFlights(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, ctx := newDoubler(t), t.Context()
		impatient, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		var got []string
		for _, outcome := range []<-chan string{
			d.start(ctx, "a", 1), d.start(impatient, "a", 2), d.start(ctx, "b", 3), d.start(ctx, "c", panics),
			d.start(ctx, "a", 5), d.start(impatient, "d", 6), d.start(ctx, "b", 7), d.start(ctx, "e", 8),
		} {
			got = append(got, <-outcome)
		}
		const left = "0 context deadline exceeded"
		if want := []string{"2 <nil>", left, "6 <nil>", "0 the store panicked: boom", "10 <nil>", left, "14 <nil>", "16 <nil>"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		if want := []string{"a[1]", "a[5]b[3 7]", "c[-2]", "e[8]"}; !slices.Equal(d.flights, want) {
			t.Errorf("the flights were %q, want %q", d.flights, want)
		}
	})
}

func TestAbandonedFlightsGiveUpTheirTurnWithinABound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(t)
		for i := range 2 * maxAbandoned {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			d.start(ctx, "a", hangs)
			later, cancelLater := context.WithTimeout(t.Context(), 2*time.Minute)
			if got := <-d.start(later, "a", 1); (got == "2 <nil>") != (i < maxAbandoned) {
				t.Errorf("behind hung flight %d: %s", i+1, got)
			}
			cancel()
			cancelLater()
		}
	})
}

func TestQueueThatMovesIsNoTimeout(t *testing.T) {
	for first, wantAfter := range map[int]time.Duration{1: 11 * time.Second, hangs: 2 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			d, start := newDoubler(t), time.Now()
			others, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			d.start(others, "first", first)
			for i := range 19 { // of callers that the guard knows nothing about
				d.start(others, fmt.Sprint(i), 1)
			}
			_, err := guard.Call(t.Context(), guard.New(2*time.Second, slog.New(slog.DiscardHandler)), func(ctx context.Context) (int, error) {
				return d.Do(ctx, "last", 1)
			})
			if (err != nil) != (first == hangs) || time.Since(start) != wantAfter {
				t.Errorf("behind job %d: %v after %v", first, err, time.Since(start))
			}
			time.Sleep(time.Minute) // for the rest to land
		})
	}
}
