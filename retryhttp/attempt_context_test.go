package retryhttp_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// spying puts a wrapper beneath s's client, and returns where it leaves the latest attempt's context.
func (s *site) spying() *context.Context {
	attempt := new(context.Context)
	s.over(roundTripFunc(func(req *http.Request) (*http.Response, error) {
		*attempt = req.Context()
		return s.base.RoundTrip(req)
	}))
	return attempt
}

// The server ends its side of the stream at once, and then reads the upload. Go's server cannot do that.
func TestUploadOutlivesAnEarlyAnswer(t *testing.T) {
	const endStream, endHeaders, status204 = 1, 4, 0x89
	received := make(chan string, 1)
	target := "http://" + listen(t, func(conn *net.TCPConn) {
		var upload strings.Builder
		defer func() { received <- upload.String() }()
		_, _ = io.CopyN(io.Discard, conn, int64(len(clientPreface)))
		_, _ = conn.Write(frame(frameSettings, 0))
		for {
			var head [9]byte
			if _, err := io.ReadFull(conn, head[:]); err != nil {
				return
			}
			content, _ := io.ReadAll(io.LimitReader(conn, int64(binary.BigEndian.Uint32(head[:])>>8)))
			switch kind, flags := head[3], head[4]; kind {
			case frameHeaders:
				_, _ = conn.Write([]byte{0, 0, 1, frameHeaders, endStream | endHeaders, 0, 0, 0, 1, status204})
			case frameData:
				if upload.Write(content); flags&endStream != 0 {
					return
				}
			case frameReset:
				return
			}
		}
	})
	s := unstartedSite(t, true, nil, nil)
	s.base = &http.Transport{Protocols: withoutTLS(true)}
	attempt := s.spying()
	r, w := io.Pipe()
	req, _ := http.NewRequestWithContext(t.Context(), "PUT", target, r)
	s.want(send(s.client, req), 204, 0, 0)

	_, _ = io.WriteString(w, "payload")
	_ = w.Close()
	if got := <-received; got != "payload" {
		t.Errorf("the server got %q", got)
	}
	await(t, "the attempt's context to end", (*attempt).Done())
}

func TestBodyThatIsOverNeedsNoClose(t *testing.T) {
	bothProtocolsInFakeTime(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			method       string
			status, size int
		}{{"GET", 200, 0}, {"GET", 200, 10}, {"GET", 200, 100 << 10}, {"HEAD", 200, 0}, {"GET", 204, 0}, {"GET", 304, 0}, {"PUT", 200, 0}} {
			s := serve(answering(tt.status, headers("Content-Length", strconv.Itoa(tt.size)), strings.Repeat("x", tt.size)))
			attempt := s.spying()
			resp, err := s.client.Do(s.request(tt.method, strings.NewReader("payload"))) //nolint:bodyclose // that is the point
			if err != nil {
				t.Fatal(err)
			}
			_, err = io.ReadFull(resp.Body, make([]byte, tt.size))
			time.Sleep(time.Minute)
			synctest.Wait()
			if err != nil || (*attempt).Err() == nil {
				t.Errorf("%+v: %v, and the attempt's context has %v", tt, err, (*attempt).Err())
			}
		}
	})
}

func TestHandlerMayLingerAfterItsLastByte(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSiteInMemory(t, true, func(_ int, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "4")
			_, _ = io.WriteString(w, "text")
			w.(http.Flusher).Flush()
			time.Sleep(time.Hour)
			if r.Context().Err() == nil {
				w.Header().Set(http.TrailerPrefix+"Sum", "4")
			}
		})
		s.spying()
		start := time.Now()
		resp, err := s.client.Do(s.request("GET", nil))
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if _, err := io.ReadFull(resp.Body, make([]byte, 4)); err != nil || time.Since(start) > 0 {
			t.Errorf("%v after %v", err, time.Since(start))
		}
		rest, err := io.ReadAll(resp.Body)
		if err != nil || len(rest) > 0 {
			t.Errorf("then %q and %v", rest, err)
		}
		wantEqual(t, "the trailer", resp.Trailer.Get("Sum"), "4")
	})
}

func TestBodyOfAWrapperIsWholeAndClosedOnce(t *testing.T) {
	for _, read := range []int64{4, 100} {
		synctest.Test(t, func(t *testing.T) {
			const text = "longer than it says"
			body := &countedBody{ReadCloser: io.NopCloser(io.MultiReader(strings.NewReader(text[:4]), strings.NewReader(text[4:])))}
			s := unstartedSite(t, true, nil, nil).over(roundTripFunc(func(*http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: 200, ProtoMajor: 2, ContentLength: 4, Body: body}, nil
			}))
			resp, err := s.client.Do(stubRequest(t.Context()))
			if err != nil {
				t.Fatal(err)
			}
			got, err := io.ReadAll(io.LimitReader(resp.Body, read))
			resp.Body.Close()
			synctest.Wait()
			wantEqual(t, "the error", err, nil)
			wantEqual(t, "the body", string(got), text[:min(int(read), len(text))])
			wantEqual(t, "closes", body.closes, 1)
		})
	}
}

// ReverseProxy reads resp.Trailer before the body, and the Read that finds the end writes it.
// Under -race, this fails if anything but the caller reads the body.
func TestTrailerOfAnEmptyBodyGoesThroughAProxy(t *testing.T) {
	s := newSite(t, true, func(_ int, w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "0")
		w.(http.Flusher).Flush()
		w.Header().Set(http.TrailerPrefix+"Sum", "0")
	})
	s.spying()
	proxy := proxyTo(s)
	for range 50 {
		w := httptest.NewRecorder()
		proxy.ServeHTTP(w, httptest.NewRequest("GET", "/", nil))
		if got := w.Header().Get(http.TrailerPrefix + "Sum"); got != "0" {
			t.Fatalf("got the headers %v", w.Header())
		}
	}
}
