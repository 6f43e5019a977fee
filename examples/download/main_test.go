package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
	"github.com/retryquota/retryquota/retry"
)

func Example() {
	main()
	// Output:
	// 30000 bytes of "v1": unexpected EOF
	// 60000 bytes of "v1": the download stalled
	// 50000 bytes of "v2": unexpected EOF
	// 80000 bytes of "v2", all correct: true
}

const stall = 10 * time.Second

// A site is a server in memory, for use under testing/synctest.
type site struct {
	client   *http.Client
	requests atomic.Int64
	down     atomic.Bool // it refuses connections
}

func newSite(t *testing.T, h http.Handler) *site {
	s, l := &site{}, testserver.NewPipeListener()
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		s.requests.Add(1)
		h.ServeHTTP(w, req)
	})}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { _ = server.Close() })
	s.client = &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
		if s.down.Load() {
			return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
		}
		return l.Dial(ctx, network, addr)
	}}}
	return s
}

// fetchFile downloads url, and returns what the file then holds.
func fetchFile(t *testing.T, client *http.Client, url string, stall time.Duration) ([]byte, error) {
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	if err != nil {
		t.Fatal(err)
	}
	d := &download{client: client, url: url, file: file, stall: stall}
	err = d.run(t.Context(), retry.NewStandard(patient))
	got, readErr := os.ReadFile(file.Name())
	return got, errors.Join(err, readErr, file.Close())
}

func (s *site) fetchFile(t *testing.T) ([]byte, error) {
	return fetchFile(t, s.client, "http://127.0.0.1/file", stall)
}

// rewriting lets change alter each request's headers before h sees them.
func rewriting(h http.Handler, change func(http.Header)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		change(req.Header)
		h.ServeHTTP(w, req)
	})
}

func ignoring(name string, h http.Handler) http.Handler {
	return rewriting(h, func(header http.Header) { header.Del(name) })
}

func answering(status int) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) })
}

func TestTheRightBytes(t *testing.T) {
	old, current := newVersion(`"old"`, 10_000), newVersion(`"new"`, 10_000)
	short := newVersion(`"short"`, 1000)
	weak := func(v version) version { return version{`W/"same"`, v.content} }
	untagged := func(v version) version { return version{"", v.content} }
	silent := http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() })
	slow := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(current.content); i += 100 {
			time.Sleep(stall * 9 / 10)
			_, _ = w.Write(current.content[i : i+100])
			_ = http.NewResponseController(w).Flush()
		}
	})
	fromTheStart := rewriting(current, func(h http.Header) { h.Set("Range", "bytes=0-") })
	inSmallRanges := rewriting(current, func(h http.Header) {
		var first int
		_, _ = fmt.Sscanf(h.Get("Range"), "bytes=%d-", &first)
		h.Set("Range", fmt.Sprintf("bytes=%d-%d", first, first+1999))
	})

	for _, tt := range []struct {
		fault    string
		server   http.Handler
		want     version
		requests int64
	}{
		{"none", current, current, 1},
		{"more cuts than MaxAttempts", cutAfter(100, current), current, 100},
		{"stalls", stallAfter(1000, current), current, 10},
		{"a stall before the headers", inTurn(silent, current), current, 2},
		{"a slow body is no stall", slow, current, 1},
		{"a 503 midway", inTurn(cutAfter(4000, current), answering(503), cutAfter(6000, current)), current, 3},
		{"Range is ignored", ignoring("Range", inTurn(cutAfter(4000, current), current)), current, 2},
		{"the wrong range", inTurn(cutAfter(4000, current), fromTheStart, current), current, 3},
		{"less than the range", inTurn(cutAfter(4000, current), inSmallRanges), current, 4},
		{"a new version", inTurn(cutAfter(4000, old), current), current, 2},
		{"a new version, and more cuts", inTurn(cutAfter(9000, old), cutAfter(1000, current)), current, 11},
		{"a shorter version", inTurn(cutAfter(4000, old), short), short, 2},
		{"a new version, and If-Range is ignored", ignoring("If-Range", inTurn(cutAfter(4000, old), current)), current, 3},
		{"a shorter version, and If-Range is ignored", ignoring("If-Range", inTurn(cutAfter(4000, old), short)), short, 3},
		{"a new version with the same weak ETag", ignoring("If-Range", inTurn(cutAfter(4000, weak(old)), weak(current))), current, 2},
		{"a new version without an ETag", inTurn(cutAfter(4000, untagged(old)), untagged(current)), current, 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newSite(t, tt.server)
			got, err := s.fetchFile(t)
			if err != nil || !bytes.Equal(got, tt.want.content) {
				t.Errorf("%s: %d bytes that are not the file's, or the error %v", tt.fault, len(got), err)
			}
			if got := s.requests.Load(); got != tt.requests {
				t.Errorf("%s: %d requests, want %d", tt.fault, got, tt.requests)
			}
		})
	}
}

func TestARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v := newVersion(`"v"`, 10_000)
		var s *site
		crashing := rewriting(cutAfter(4000, v), func(http.Header) {
			s.down.Store(true)
			time.AfterFunc(14*time.Second, func() { s.down.Store(false) })
		})
		s = newSite(t, inTurn(crashing, cutAfter(6000, v)))
		if got, err := s.fetchFile(t); err != nil || !bytes.Equal(got, v.content) {
			t.Errorf("%d bytes, and the error %v", len(got), err)
		}
	})
}

func TestAHopelessDownloadEnds(t *testing.T) {
	v := newVersion(`"v"`, 10_000)
	for _, tt := range []struct {
		fault    string
		server   http.Handler
		requests int64
	}{
		{"no such file", answering(404), 1},
		{"always cut at the same place", ignoring("Range", cutAfter(4000, v)), 5},
		{"never a byte", stallAfter(0, v), 5},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newSite(t, tt.server)
			if _, err := s.fetchFile(t); err == nil || s.requests.Load() != tt.requests {
				t.Errorf("%s: %v after %d requests, want an error after %d", tt.fault, err, s.requests.Load(), tt.requests)
			}
		})
	}
}

func TestOverHTTP2(t *testing.T) {
	t.Parallel()
	v := newVersion(`"v"`, 100_000)
	server := httptest.NewUnstartedServer(inTurn(cutAfter(30_000, v), stallAfter(30_000, v), v))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	if got, err := fetchFile(t, server.Client(), server.URL, time.Second); err != nil || !bytes.Equal(got, v.content) {
		t.Errorf("%d bytes, and the error %v", len(got), err)
	}
}
