package retryhttp_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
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

func TestUploadOutlivesAnEarlyAnswer(t *testing.T) {
	data := noise(3 << 20) // more than the server buffers
	for name, body := range map[string]func() io.Reader{
		"in memory": func() io.Reader { return bytes.NewReader(data) },
		"a stream":  func() io.Reader { return io.MultiReader(bytes.NewReader(data)) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				verify, done := verifying(t, data, 0), make(chan struct{})
				s := newSiteInMemory(t, true, func(n int, w http.ResponseWriter, r *http.Request) {
					defer close(done)
					w.WriteHeader(http.StatusNoContent)
					w.(http.Flusher).Flush()
					time.Sleep(time.Second)
					verify(n, w, r)
				})
				attempt := s.spying()
				resp, err := s.client.Do(s.request("PUT", body()))
				if err != nil || resp.Body.Close() != nil {
					t.Fatal(err)
				}
				await(t, "the upload", done)
				synctest.Wait()
				if (*attempt).Err() == nil {
					t.Error("the attempt's context has not ended")
				}
			})
		})
	}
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
			time.Sleep(time.Second)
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
		if rest, err := io.ReadAll(resp.Body); err != nil || len(rest) > 0 || resp.Trailer.Get("Sum") != "4" {
			t.Errorf("then %q, %v and the trailer %v", rest, err, resp.Trailer)
		}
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
			if err != nil || string(got) != text[:min(int(read), len(text))] || body.closes != 1 {
				t.Errorf("got %q and %v, with %d closes", got, err, body.closes)
			}
		})
	}
}
