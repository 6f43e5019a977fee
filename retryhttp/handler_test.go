package retryhttp_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/http/httputil"
	"net/textproto"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// watched puts h under retryhttp.Handler.
func watched(h http.HandlerFunc) handler {
	return func(_ int, w http.ResponseWriter, r *http.Request) { retryhttp.Handler(h).ServeHTTP(w, r) }
}

func giveUp(ctx context.Context) {
	_, _ = retry.Do(ctx, retry.NewStandard(noBackoff), func(context.Context) (int, error) { return 0, io.ErrUnexpectedEOF })
}

func TestHandlerSignals(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			reason string
			gaveUp bool
			status int
			header http.Header
			want   string
		}{
			{"a 5xx after giving up", true, 503, nil, "false"},
			{"any 5xx", true, 501, nil, "false"},
			{"a fault of its own", false, 503, nil, ""},
			{"a fallback that worked", true, 200, nil, ""},
			{"a 4xx that is not retried", true, 404, nil, ""},
			{"a 4xx that is", true, 429, nil, "false"},
			{"a throttle of its own", false, 429, nil, ""},
			{"a throttle with its own wait", true, 429, headers("Retry-After", "1"), ""},
			{"the handler's own word", true, 503, headers("X-Should-Retry", "true"), "true"},
			{"the handler's own wait", true, 503, headers("Retry-After", "0"), ""},
			{"a wait in milliseconds", true, 503, headers("Retry-After-Ms", "5"), ""},
		} {
			s := serve(watched(func(w http.ResponseWriter, r *http.Request) {
				if tt.gaveUp {
					giveUp(r.Context())
				}
				w.WriteHeader(http.StatusEarlyHints)
				maps.Copy(w.Header(), tt.header)
				http.Error(w, "text", tt.status)
			}))
			got := send(s.Client(), s.request("GET", nil))
			wantEqual(t, tt.reason+": the status", got.status, tt.status)
			wantEqual(t, tt.reason+": the body", got.body, "text\n")
			wantEqual(t, tt.reason+": X-Should-Retry", got.header.Get("X-Should-Retry"), tt.want)
		}
	})
}

func TestOnlyTheTierNextToTheFaultRetries(t *testing.T) {
	bothProtocols(t, func(_ *testing.T, serve serveFunc) {
		bottom := serve(statuses(503))
		top := bottom
		for range 3 {
			below := top
			top = serve(watched(func(w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(send(below.client, below.request("GET", nil).WithContext(r.Context())).status)
			}))
		}
		got := top.get()
		top.want(got, 503, retry.ServerRefused, 1)
		bottom.want(got, 503, retry.ServerRefused, 3)
	})
}

func TestProxiesDoNotMultiplyRetries(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		for _, tt := range []struct {
			status int
			header http.Header
		}{
			{503, headers("Retry-After", "0")}, {503, headers("Retry-After-Ms", "1")}, {408, nil}, {429, nil}, {429, headers("Retry-After", "0")},
			{503, headers("X-Should-Retry", "true")}, {409, headers("X-Should-Retry", "true")}, {409, headers("Stripe-Should-Retry", "true")},
			{403, headers("X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint(unixDate))},
		} {
			bottom := serve(answering(tt.status, tt.header, ""))
			got := serve(watched(proxyTo(serve(watched(proxyTo(bottom).ServeHTTP))).ServeHTTP)).get()
			what := fmt.Sprintf("%+v", tt)
			wantEqual(t, what+": the status", got.status, tt.status)
			wantEqual(t, what+": X-Should-Retry", got.header.Get("X-Should-Retry"), "false")
			wantEqual(t, what+": requests", bottom.requests.Load(), 3)
			for name := range tt.header {
				if name != "X-Should-Retry" && got.header.Get(name) != tt.header.Get(name) {
					t.Errorf("%v arrived as %v", tt.header, got.header)
				}
			}
		}

		bottom := serve(answering(503, headers("Retry-After", "0"), ""))
		proxy := proxyTo(bottom)
		proxy.ModifyResponse = func(resp *http.Response) error { resp.Header.Set("Retry-After-Ms", "1"); return nil }
		bottom.want(serve(watched(proxy.ServeHTTP)).get(), 503, retry.AttemptsSpent, 9) // that wait is the proxy's own
	})
}

func proxyTo(s *site) *httputil.ReverseProxy {
	target, _ := url.Parse(s.URL)
	return &httputil.ReverseProxy{Transport: s.client.Transport, Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }}
}

func TestOuterMiddlewareSeesTheRouteAndTheForm(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /items/{id}/{rest...}", func(_ http.ResponseWriter, r *http.Request) { _ = r.ParseForm() })
	r := httptest.NewRequest("POST", "/items/7/a/b?q=1", strings.NewReader("p=2"))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	retryhttp.Handler(mux).ServeHTTP(httptest.NewRecorder(), r)
	got := fmt.Sprintln(r.Pattern, r.PathValue("id"), r.PathValue("rest"), r.Form, r.PostForm)
	if got != "POST /items/{id}/{rest...} 7 a/b map[p:[2] q:[1]] map[p:[2]]\n" {
		t.Error(got)
	}
}

func TestHandlerStreams(t *testing.T) {
	bothProtocols(t, func(t *testing.T, serve serveFunc) {
		proceed := make(chan struct{})
		s := serve(watched(func(w http.ResponseWriter, r *http.Request) {
			control := http.NewResponseController(w)
			if err := errors.Join(control.SetWriteDeadline(time.Now().Add(time.Minute)), control.EnableFullDuplex()); err != nil {
				t.Error(err)
			}
			if _, hijacks := w.(http.Hijacker); hijacks != (r.ProtoMajor == 1) {
				t.Errorf("over %s, the writer is a Hijacker: %v", r.Proto, hijacks)
			}
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("Trailer", "Sum")
			_, _ = io.WriteString(w, "a")
			w.(http.Flusher).Flush()
			<-proceed
			_, _ = w.(io.ReaderFrom).ReadFrom(strings.NewReader("b"))
			if err := control.Flush(); err != nil {
				t.Error(err)
			}
			<-proceed
			w.Header().Set("Sum", "ab")
		}))
		defer close(proceed)
		early := 0
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			Got1xxResponse: func(code int, _ textproto.MIMEHeader) error { early = code; return nil },
		})
		resp, err := s.client.Do(s.request("GET", nil).WithContext(ctx))
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		got := make([]byte, 2)
		for i := range got {
			_, _ = io.ReadFull(resp.Body, got[i:i+1])
			proceed <- struct{}{}
		}
		_, err = io.Copy(io.Discard, resp.Body)
		wantEqual(t, "the error", err, nil)
		wantEqual(t, "the early status", early, 103)
		wantEqual(t, "the body", string(got), "ab")
		wantEqual(t, "the trailer", resp.Trailer.Get("Sum"), "ab")
	})
}

func TestHandlerHijacks(t *testing.T) {
	s := newSite(t, false, watched(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := w.(http.Hijacker).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 418 Raw\r\nContent-Length: 0\r\n\r\n")
	}))
	s.want(s.get(), 418, 0, 1)
}

// A copyingWriter can take a file without a copy, and cannot flush.
type copyingWriter struct {
	http.ResponseWriter
	from io.Reader
}

func (w *copyingWriter) ReadFrom(r io.Reader) (int64, error) { w.from = r; return 0, nil }

func TestHandlerOffersWhatTheWriterHas(t *testing.T) {
	writer, source := &copyingWriter{ResponseWriter: httptest.NewRecorder()}, strings.NewReader("file")
	retryhttp.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, flushes := w.(http.Flusher)
		if err := http.NewResponseController(w).Flush(); flushes || !errors.Is(err, http.ErrNotSupported) {
			t.Errorf("the writer is a Flusher: %v; flushing gives %v", flushes, err)
		}
		_, _ = w.(io.ReaderFrom).ReadFrom(source)
	})).ServeHTTP(writer, httptest.NewRequest("GET", "/", nil))
	if writer.from != source {
		t.Error("ReadFrom was not passed on")
	}
}

func TestHandlerLeavesRoutesAndUploadsToTheServer(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{$}", func(_ http.ResponseWriter, r *http.Request) {
		err := r.ParseMultipartForm(1)
		if files, _ := os.ReadDir(os.TempDir()); err != nil || len(files) == 0 {
			t.Errorf("the upload is in no file: %v", err)
		}
	})
	s := newSite(t, false, func(_ int, w http.ResponseWriter, r *http.Request) {
		retryhttp.Handler(mux).ServeHTTP(w, r)
		_, _ = io.WriteString(w, r.Pattern)
	})
	var form bytes.Buffer
	parts := multipart.NewWriter(&form)
	part, _ := parts.CreateFormFile("f", "f")
	_, _ = part.Write(noise(100))
	_ = parts.Close()
	req := s.request("POST", &form)
	req.Header.Set("Content-Type", parts.FormDataContentType())
	got := send(s.client, req)
	s.Close() // which waits for the request to be cleaned up
	if files, _ := os.ReadDir(dir); got.body != "POST /{$}" || len(files) > 0 {
		t.Errorf("the route is %q, and %d files are left", got.body, len(files))
	}
}
