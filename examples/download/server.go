package main

import (
	"bytes"
	"crypto/rand"
	"net/http"
	"sync/atomic"
	"time"
)

// A version is a handler that serves one version of the file, with ranges.
type version struct {
	etag    string
	content []byte
}

func newVersion(etag string, size int) version {
	content := make([]byte, size)
	_, _ = rand.Read(content) // it never fails
	return version{etag, content}
}

func (v version) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if v.etag != "" {
		w.Header().Set("ETag", v.etag)
	}
	http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(v.content))
}

// inTurn gives one request to each handler, and all further ones to the last.
func inTurn(handlers ...http.Handler) http.Handler {
	var requests atomic.Int64
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		handlers[min(int(requests.Add(1)), len(handlers))-1].ServeHTTP(w, req)
	})
}

// cutAfter breaks the connection after n bytes of h's body.
func cutAfter(n int, h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h.ServeHTTP(&faultyWriter{ResponseWriter: w, left: n, beforeCut: func() {}}, req)
	})
}

// stallAfter falls silent after n bytes of h's body, until the client leaves.
func stallAfter(n int, h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h.ServeHTTP(&faultyWriter{ResponseWriter: w, left: n, beforeCut: func() { <-req.Context().Done() }}, req)
	})
}

// A faultyWriter aborts a response whose body is longer than left.
type faultyWriter struct {
	http.ResponseWriter
	left      int
	beforeCut func()
}

func (w *faultyWriter) Write(p []byte) (int, error) {
	if len(p) <= w.left {
		w.left -= len(p)
		return w.ResponseWriter.Write(p)
	}
	_, _ = w.ResponseWriter.Write(p[:w.left])
	_ = http.NewResponseController(w.ResponseWriter).Flush()
	w.beforeCut()
	panic(http.ErrAbortHandler)
}
