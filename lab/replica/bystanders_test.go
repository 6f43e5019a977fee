package replica

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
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
	{"POST", "/echo/replaced", 100, false},
	{"POST", "/echo/replaced", 100, true},
	{"POST", "/early", 1 << 10, false},
	{"POST", "/early", 4 << 10, false},
	{"POST", "/early", 100 << 10, false},
	{"PUT", "/early", 100 << 10, false},
}

// replacing is a base that sends some bodies through a pipe, as one that compresses them does.
func replacing(base http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if !strings.HasSuffix(req.URL.Path, "/replaced") {
			return base.RoundTrip(req)
		}
		r, w := io.Pipe()
		go func() {
			defer req.Body.Close()
			_, err := io.Copy(w, req.Body)
			w.CloseWithError(err)
		}()
		replaced := req.Clone(req.Context())
		replaced.Body, replaced.GetBody, replaced.ContentLength = r, nil, -1
		return base.RoundTrip(replaced)
	})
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
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("got %s", resp.Status)
	}
	if strings.HasPrefix(b.path, "/echo") && !bytes.Equal(echo, data) {
		return fmt.Errorf("a wrong echo of %d bytes, with the error %w", len(echo), err)
	}
	return err
}

func TestBystandersAreUnharmed(t *testing.T) {
	rounds := 4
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
				if strings.HasPrefix(r.URL.Path, "/echo") { // in two parts, so that a retirement can come between them
					body, _ := io.ReadAll(r.Body)
					_, _ = w.Write(body[:len(body)/2])
					_ = http.NewResponseController(w).Flush()
					time.Sleep(time.Millisecond)
					_, _ = w.Write(body[len(body)/2:])
				}
			})
			defer s.stop()
			var retired, sent atomic.Int64
			direct := pool(100)
			for round := range rounds { // each has a new retryer, and so a full budget of retirements
				base := []http.RoundTripper{replacing(direct), direct}[round%2]
				c := retrying(base, counting(&retired))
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
