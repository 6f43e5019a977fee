package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"sync/atomic"
)

// A shop is the API. It fails certain requests, by their number, and prints each failure.
type shop struct{ requests atomic.Int64 }

var failures = map[int64]struct {
	status int
	code   string
}{
	2: {http.StatusForbidden, "rate_limited"},
	4: {http.StatusServiceUnavailable, "restarting"},
	6: {http.StatusConflict, "locked"},
	8: {http.StatusServiceUnavailable, "restarting"},
	9: {http.StatusTooManyRequests, "out_of_credit"},
}

func (s *shop) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var answer any
	switch failure, fails := failures[s.requests.Add(1)]; {
	case fails:
		fmt.Println("  server:", r.URL.Path, failure.status, failure.code)
		if failure.code == "rate_limited" {
			w.Header().Set("X-RateLimit-Remaining", "0")
			w.Header().Set("X-RateLimit-Reset", "1")
		}
		w.WriteHeader(failure.status)
		answer = apiError{failure.code}
	case r.URL.Path == "/search":
		var q query
		_ = json.NewDecoder(r.Body).Decode(&q)
		stock := []string{"apple", "pear", "plum"}
		answer = page{Items: stock[q.Page : q.Page+1], More: q.Page+1 < len(stock)}
	default:
		var item string
		_ = json.NewDecoder(r.Body).Decode(&item)
		answer = "one " + item + " is on its way"
	}
	_ = json.NewEncoder(w).Encode(answer)
}
