package replica

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A bystander is a kind of request that works, on connections where every GET fails.
type bystander struct {
	method, path string
	size         int
	streamed     bool
}

var bystanders = []bystander{
	{"POST", "/echo", 100, false},
	{"POST", "/echo", 100, true},
	{"POST", "/echo", 200 << 10, false},
	{"POST", "/echo", 200 << 10, true},
	{"POST", "/early", 1 << 10, false},
	{"POST", "/early", 4 << 10, false},
	{"POST", "/early", 100 << 10, false},
	{"PUT", "/early", 100 << 10, false},
}

func (b bystander) send(ctx context.Context, c *http.Client, url string) error {
	data := bytes.Repeat([]byte("x"), b.size)
	var body io.Reader = bytes.NewReader(data)
	if b.streamed {
		body = io.MultiReader(body)
	}
	req, _ := http.NewRequestWithContext(ctx, b.method, url+b.path+"?"+rand.Text(), body)
	resp, err := c.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	echo, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK || b.path == "/echo" && !bytes.Equal(echo, data) {
		return fmt.Errorf("%s, with %d bytes and the error %w", resp.Status, len(echo), err)
	}
	return err
}

func TestBystandersAreUnharmed(t *testing.T) {
	rounds := 3
	if *full {
		rounds = 200
	}
	for _, http2 := range []bool{false, true} {
		t.Run("HTTP2="+strconv.FormatBool(http2), func(t *testing.T) {
			var handled sync.Map
			s := newService(t, http2, 0, func(_, _ int64, w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodGet {
					answer(w, http.StatusServiceUnavailable)
					return
				}
				if _, again := handled.LoadOrStore(r.URL.RawQuery, true); again {
					t.Errorf("%s %s was handled twice", r.Method, r.URL.Path)
				}
				if r.URL.Path == "/echo" { // in two parts, so that a retirement can come between them
					body, _ := io.ReadAll(r.Body)
					_, _ = w.Write(body[:len(body)/2])
					_ = http.NewResponseController(w).Flush()
					time.Sleep(time.Millisecond)
					_, _ = w.Write(body[len(body)/2:])
				}
			})
			defer s.stop()
			var retired, sent atomic.Int64
			base := pool(100)
			for range rounds { // each has a new retryer, and so a full budget of retirements
				c := retrying(base, func(o *retry.StandardOptions) {
					o.MaxAttempts, o.MaxHold = 1, 0
					o.Observe = func(_ context.Context, e retry.Event) {
						if e.Outcome == retry.Retired {
							retired.Add(1)
						}
					}
				})
				var workers sync.WaitGroup
				for _, b := range bystanders {
					workers.Go(func() {
						for range 5 {
							for range 3 {
								calling(c, false, s.URL)(t.Context())
							}
							sent.Add(1)
							if err := b.send(t.Context(), c, s.URL); err != nil {
								t.Errorf("%+v: %v", b, err)
							}
						}
					})
				}
				workers.Wait()
			}
			t.Logf("%d bystanders, and %d retirements", sent.Load(), retired.Load())
			if retired.Load() < int64(rounds) {
				t.Error("too few connections were retired to show anything")
			}
		})
	}
}
