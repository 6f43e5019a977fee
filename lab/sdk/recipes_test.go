package sdk

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"golang.org/x/time/rate"

	"github.com/retryquota/retryquota/retry"
)

// recipes are those of docs/aws-sdk.md, and the client whose settings they must keep.
var recipes = map[string]func(aws.Config) *dynamodb.Client{
	"stock":             func(cfg aws.Config) *dynamodb.Client { return dynamodb.NewFromConfig(cfg) },
	"the SDK's retryer": withElasticQuota,
	"our retryer":       withOurRetryer,
}

func TestRecipesKeepTheAttempts(t *testing.T) {
	for name, recipe := range recipes {
		for _, mode := range []aws.RetryMode{"", aws.RetryModeAdaptive} {
			for configured, want := range map[int]int{0: 4, 7: 7} {
				synctest.Test(t, func(t *testing.T) {
					s := scripted(busy)
					cfg := direct(s, nil)
					cfg.RetryMode, cfg.RetryMaxAttempts = mode, configured
					_, _ = recipe(cfg).ListTables(t.Context(), nil)
					if s.requests() != want {
						t.Errorf("%s, mode %q: %d attempts, want %d", name, mode, s.requests(), want)
					}
				})
			}
		}
	}
}

// In adaptive mode, a throttle slows down the first attempts of later calls too.
func TestRecipesKeepThePacing(t *testing.T) {
	for name, recipe := range recipes {
		for mode, wantPaced := range map[aws.RetryMode]bool{"": false, aws.RetryModeAdaptive: true} {
			synctest.Test(t, func(t *testing.T) {
				s := scripted(throttled, ok)
				cfg := direct(slow(time.Millisecond, s), nil)
				cfg.RetryMode, cfg.RetryMaxAttempts = mode, 1
				db := recipe(cfg)
				_, _ = db.ListTables(t.Context(), nil)

				// The deadline comes before the SDK's first turn, at which it would spin on a fake clock.
				ctx, cancel := context.WithTimeout(t.Context(), 2*time.Millisecond)
				defer cancel()
				var wg sync.WaitGroup
				for range 20 {
					wg.Go(func() { _, _ = db.ListTables(ctx, nil) })
				}
				wg.Wait()
				sent := s.requests() - 1
				if wantPaced && sent > 10 {
					t.Errorf("%s, mode %q: %d of 20 calls were sent at once, want them paced", name, mode, sent)
				}
				if !wantPaced && sent != 20 {
					t.Errorf("%s, mode %q: only %d of 20 calls were sent at once", name, mode, sent)
				}
			})
		}
	}
}

// A table is DynamoDB's BatchWriteItem for the table "orders". Like the service, it returns
// what it has no room for as unprocessed, and throttles a request if it has room for nothing.
type table struct {
	room func(asked int) int

	mu       sync.Mutex
	requests int
	written  map[string]int // how often, by the item's JSON
}

func newTable(room func(asked int) int) *table { return &table{room: room, written: map[string]int{}} }

func (tb *table) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var in struct{ RequestItems map[string][]json.RawMessage }
	if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	tb.mu.Lock()
	defer tb.mu.Unlock()
	tb.requests++
	items := in.RequestItems["orders"]
	n := tb.room(len(items))
	if n == 0 {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, `{"__type":"ProvisionedThroughputExceededException"}`)
		return
	}
	for _, item := range items[:n] {
		tb.written[string(item)]++
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"UnprocessedItems": map[string]any{"orders": items[n:]}})
}

func puts(n int) []types.WriteRequest {
	items := make([]types.WriteRequest, n)
	for i := range items {
		items[i].PutRequest = &types.PutRequest{Item: map[string]types.AttributeValue{"id": &types.AttributeValueMemberN{Value: strconv.Itoa(i)}}}
	}
	return items
}

func TestProgressFinishesABatchJob(t *testing.T) {
	const items, perSecond = 3000, 200
	for _, tt := range []struct {
		workers int
		mode    aws.RetryMode
	}{{1, ""}, {1, aws.RetryModeAdaptive}, {8, aws.RetryModeAdaptive}, {64, aws.RetryModeAdaptive}} {
		synctest.Test(t, func(t *testing.T) {
			capacity := rate.NewLimiter(perSecond, perSecond)
			orders := newTable(func(asked int) int {
				n := min(asked, int(capacity.Tokens()))
				capacity.AllowN(time.Now(), n)
				return n
			})
			cfg := direct(slow(10*time.Millisecond, orders), nil)
			cfg.RetryMode = tt.mode
			r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = tt.mode == aws.RetryModeAdaptive })
			db, start := withOurRetryer(cfg), time.Now()
			batches := make(chan []types.WriteRequest)
			var wg sync.WaitGroup
			for range tt.workers {
				wg.Go(func() {
					for batch := range batches {
						if err := writeBatch(t.Context(), r, db, batch); err != nil {
							t.Error(err)
						}
					}
				})
			}
			for batch := range slices.Chunk(puts(items), 25) {
				batches <- batch
			}
			close(batches)
			wg.Wait()

			took := time.Since(start)
			t.Logf("%+v: %v, in %d requests", tt, took, orders.requests)
			if len(orders.written) != items {
				t.Errorf("%+v: %d items were written", tt, len(orders.written))
			}
			if took > 20*time.Second || orders.requests > 600 {
				t.Errorf("%+v: it took %v and %d requests", tt, took, orders.requests)
			}
			for item, times := range orders.written {
				if times != 1 {
					t.Errorf("%s was written %d times", item, times)
				}
			}
		})
	}
}
