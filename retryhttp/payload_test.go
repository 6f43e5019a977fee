package retryhttp_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A file counts its closes.
type file struct {
	*os.File
	closes atomic.Int64
	closed chan struct{}
}

func newFile(t *testing.T, content string) *file {
	path := filepath.Join(t.TempDir(), "body")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	return &file{File: f, closed: make(chan struct{})}
}

func (f *file) Close() error {
	if f.closes.Add(1) == 1 {
		defer close(f.closed)
	}
	return f.File.Close()
}

func (f *file) wantClosedOnce(t *testing.T) {
	t.Helper()
	await(t, "the body to be closed", f.closed)
	if f.closes.Load() != 1 {
		t.Errorf("the body was closed %d times", f.closes.Load())
	}
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// verifying checks each body against want, and answers 503 until request number succeedAt.
func verifying(t *testing.T, want []byte, succeedAt int) handler {
	wantSum := crc32.ChecksumIEEE(want)
	return func(n int, w http.ResponseWriter, r *http.Request) {
		sum := crc32.NewIEEE()
		size, err := io.Copy(sum, r.Body)
		what := fmt.Sprint("request ", n)
		wantEqual(t, what+": the error", err, nil)
		wantEqual(t, what+": the size", size, int64(len(want)))
		wantEqual(t, what+": the checksum", sum.Sum32(), wantSum)
		if n < succeedAt {
			w.WriteHeader(503)
		}
	}
}

func TestLargeBodyIsNotCopied(t *testing.T) {
	data := noise(8 << 20)
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		s := serve(verifying(t, data, 3))
		s.want(send(s.client, s.request("PUT", bytes.NewReader(data))), 200, 0, 3)
	})

	// Measured over a stub, so that the server's and net/http's own buffers are left out.
	client := &http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(r *http.Request) (*http.Response, error) {
		_, _ = io.Copy(io.Discard, r.Body)
		return &http.Response{StatusCode: 503, Body: http.NoBody}, r.Body.Close()
	}), quickly)}
	for _, body := range []io.Reader{bytes.NewReader(data), io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))} {
		req, _ := http.NewRequestWithContext(t.Context(), "PUT", "http://example.com", body)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := send(client, req)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 1<<20 || reasonOf(got.err) != retry.AttemptsSpent {
			t.Errorf("%T: %d bytes allocated; %v", body, allocated, got.err)
		}
	}
}

func TestFileIsReplayedFromItsOffset(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, succeedAt := range []int{1, 3, 4} {
			s, body := serve(verifying(t, []byte("payload"), succeedAt)), newFile(t, "header payload")
			_, _ = body.Seek(7, io.SeekStart)
			req := s.request("PUT", body)
			req.Header.Set("A", "b")
			before := *req
			before.Header = req.Header.Clone()

			resp, err := s.client.Transport.RoundTrip(req)
			if err != nil || resp.Body.Close() != nil {
				t.Fatal(err)
			}
			wantEqual(t, "requests", s.requests.Load(), int64(min(succeedAt, 3)))
			body.wantClosedOnce(t)
			if !reflect.DeepEqual(&before, req) {
				t.Error("the request was modified")
			}
		}
	})
}

func TestPipeIsSentOnce(t *testing.T) {
	data := noise(1 << 20)
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		r, w, err := os.Pipe() // which has a Seek method that fails
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			_, _ = w.Write(data)
			_ = w.Close()
		}()
		s, body := serve(verifying(t, data, 2)), &file{File: r, closed: make(chan struct{})}
		s.want(send(s.client, s.request("PUT", body)), 503, retry.NotReplayable, 1)
		body.wantClosedOnce(t)
	})
}

func TestEarlyAnswerDoesNotCorruptTheRetry(t *testing.T) {
	t.Parallel()
	data := noise(8 << 20)
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for i := range 4 {
			verify := verifying(t, data, 0)
			s := serve(func(n int, w http.ResponseWriter, r *http.Request) {
				if n > 1 {
					verify(n, w, r)
					return
				}
				// Answer, and keep the upload going.
				control := http.NewResponseController(w)
				_ = control.EnableFullDuplex()
				w.Header().Set("Content-Length", "0")
				w.WriteHeader(503)
				_ = control.Flush()
				_, _ = io.Copy(io.Discard, r.Body)
			})
			section := io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
			shared := []io.ReadSeeker{section, section, bytes.NewReader(data), strings.NewReader(string(data))}[i]
			req := s.request("PUT", shared)
			if i > 0 { // a GetBody that rewinds the one reader, as many do
				req.GetBody = func() (io.ReadCloser, error) {
					_, err := shared.Seek(0, io.SeekStart)
					return io.NopCloser(shared), err
				}
			}
			s.want(send(s.client, req), 200, 0, 2)
		}
	})
}

// The first attempt goes on reading after the second has begun.
func TestAttemptsDoNotShareAReaderInMemory(t *testing.T) {
	for _, shared := range []io.ReadSeeker{bytes.NewReader([]byte("payload")), strings.NewReader("payload")} {
		var bodies []io.Reader
		req, _ := http.NewRequestWithContext(t.Context(), "PUT", "http://a.test", shared)
		req.GetBody = func() (io.ReadCloser, error) {
			_, err := shared.Seek(0, io.SeekStart)
			return io.NopCloser(shared), err
		}
		_, _ = countAttempts(roundTripFunc(func(r *http.Request) (*http.Response, error) {
			resent, err := r.GetBody() // as net/http does when a connection turns out to be dead
			bodies = append(bodies, r.Body, resent)
			return &http.Response{StatusCode: 503}, err
		}), req)
		for i, body := range bodies {
			if got, _ := io.ReadAll(body); string(got) != "payload" || len(bodies) != 6 {
				t.Errorf("%T: body %d of %d holds %q", shared, i, len(bodies), got)
			}
		}
	}
}

type endlessFile struct{ io.Seeker }

func (endlessFile) Read(p []byte) (int, error) { time.Sleep(time.Millisecond); return len(p), nil }

func TestErrorBodyIsKeptDuringAnUpload(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(func(_ int, w http.ResponseWriter, r *http.Request) {
			control := http.NewResponseController(w)
			_ = control.EnableFullDuplex()
			w.WriteHeader(503)
			_ = control.Flush()
			time.AfterFunc(0, func() { _, _ = io.CopyN(io.Discard, r.Body, 200<<10) })
			time.Sleep(50 * time.Millisecond)
			_, _ = io.WriteString(w, "busy")
		}, func(o *retry.StandardOptions) { o.RateLimiter = refusingAfterAQueue{} })
		got := send(s.client, s.request("PUT", endlessFile{strings.NewReader("")}))
		s.want(got, 503, retry.QuotaExceeded, 1)
		if got.body != "busy" {
			t.Errorf("got %q, and %v", got.body, got.err)
		}
	})
}

// refusingAfterAQueue makes a retry give up its connection, and then never lets it be sent.
type refusingAfterAQueue struct{ retry.RateLimiter }

func (refusingAfterAQueue) GetToken(ctx context.Context, _ uint) (func() error, error) {
	return nil, cmp.Or(ratelimit.MayQueue(ctx), os.ErrDeadlineExceeded)
}

// gated is a seekable body whose reads wait for a signal.
type gated struct {
	*strings.Reader
	gate chan struct{}
}

func (g gated) Read(p []byte) (int, error) {
	<-g.gate
	return g.Reader.Read(p)
}

func TestRewindWaitsForAReadUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body, attempts := gated{strings.NewReader("payload"), make(chan struct{})}, 0
		transport := retryhttp.NewTransport(roundTripFunc(func(r *http.Request) (*http.Response, error) {
			attempts++
			if attempts > 1 {
				return &http.Response{StatusCode: 200, Body: r.Body}, nil
			}
			go func() { _, _ = io.Copy(io.Discard, r.Body) }()
			synctest.Wait()
			return &http.Response{StatusCode: 503}, nil
		}), func(o *retryhttp.Options) {
			o.Retryer = func(string) *retry.Standard {
				return retry.NewStandard(noBackoff, func(o *retry.StandardOptions) {
					o.Observe = func(_ context.Context, e retry.Event) {
						if e.Outcome == retry.Retrying {
							time.AfterFunc(time.Second, func() { close(body.gate) })
						}
					}
				})
			}
		})
		req, _ := http.NewRequestWithContext(t.Context(), "PUT", "http://example.com", body)
		start := time.Now()
		resp, err := transport.RoundTrip(req)
		if err != nil || time.Since(start) != time.Second {
			t.Fatalf("%v after %v", err, time.Since(start))
		}
		if echo, _ := io.ReadAll(resp.Body); string(echo) != "payload" || resp.Body.Close() != nil {
			t.Errorf("the retry sent %q", echo)
		}
	})
}

func TestStalledBodyDoesNotHoldUpAFreshOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stalled, attempts := gated{strings.NewReader("payload"), make(chan struct{})}, 0
		defer close(stalled.gate)
		client := &http.Client{Transport: retryhttp.NewTransport(roundTripFunc(func(r *http.Request) (*http.Response, error) {
			go func() { _, _ = io.Copy(io.Discard, r.Body) }()
			synctest.Wait()
			attempts++
			return &http.Response{StatusCode: []int{503, 200}[attempts-1], Body: http.NoBody}, nil
		}))}
		req, _ := http.NewRequestWithContext(t.Context(), "PUT", "http://example.com", strings.NewReader("payload"))
		req.Body = io.NopCloser(stalled)
		if got := send(client, req); got.status != 200 {
			t.Errorf("got %+v", got)
		}
	})
}

func TestAttemptTimeoutEndsAStalledUpload(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		s := serve(statuses(200), func(o *retry.StandardOptions) { o.AttemptTimeout = time.Second })
		r, w := io.Pipe()
		defer time.AfterFunc(time.Hour, func() { _ = w.Close() }).Stop()
		start := time.Now()
		got := send(s.client, s.request("PUT", r))
		wantEqual(t, "the reason", reasonOf(got.err), retry.NotReplayable)
		wantEqual(t, "the time", time.Since(start), time.Second)
		wantIs(t, got.err, context.DeadlineExceeded)
	})
}

func TestFailedGetBodyRefunds(t *testing.T) {
	s := newSite(t, false, statuses(503))
	req := s.request("PUT", strings.NewReader("payload"))
	req.GetBody = func() (io.ReadCloser, error) { return nil, os.ErrNotExist }
	got := send(s.client, req)
	wantInText(t, got.err, "503")
	wantInText(t, got.err, "does not exist")
	wantEqual(t, "tokens", s.quota.Remaining(), 500)
}
