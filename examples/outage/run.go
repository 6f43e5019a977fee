package main

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/retryquota/retryquota"
	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A row counts the calls that began in one step of the timeline, and the requests sent in it.
type row struct{ calls, lost, refused, requests int }

// A run is one client, with a server of its own.
type run struct {
	states  []state // of the server, for each row
	rowTime time.Duration
	options func(*retry.StandardOptions)
	start   time.Time
	base    http.Transport
	err     error // of the server

	mu      sync.Mutex
	rows    []row
	refusal error // the first by the quota
}

func newRun(states []state, rowTime time.Duration, options func(*retry.StandardOptions)) *run {
	return &run{states: states, rowTime: rowTime, options: options, rows: make([]row, len(states)), base: http.Transport{MaxIdleConnsPerHost: 32}}
}

func (r *run) play() {
	client := &http.Client{Transport: retryhttp.NewTransport(r, func(o *retryhttp.Options) {
		o.Retryer = func(string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) { o.Name = "demo" }, r.options)
		}
	})}
	defer r.base.CloseIdleConnections()
	s := &server{addr: "127.0.0.1:0"}
	defer s.stop()
	var calls sync.WaitGroup
	defer calls.Wait()

	r.start = time.Now()
	for i := range len(r.rows) * callsPerRow {
		time.Sleep(time.Until(r.start.Add(time.Duration(i) * r.rowTime / callsPerRow)))
		index := i / callsPerRow
		r.err = s.become(r.states[index])
		if r.err != nil {
			return
		}
		url := "http://" + s.addr
		calls.Go(func() { r.count(index, get(client, url)) })
	}
}

// RoundTrip counts each request, also those that find no server.
func (r *run) RoundTrip(req *http.Request) (*http.Response, error) {
	r.mu.Lock()
	r.rows[min(int(time.Since(r.start)/r.rowTime), len(r.rows)-1)].requests++
	r.mu.Unlock()
	return r.base.RoundTrip(req)
}

func get(client *http.Client, url string) error {
	req, err := http.NewRequestWithContext(context.Background(), http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return retryhttp.Stopped(resp)
}

func (r *run) count(index int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rows[index].calls++
	if err != nil {
		r.rows[index].lost++
	}
	if errors.As(err, new(retryquota.QuotaExceededError)) {
		r.rows[index].refused++
		if r.refusal == nil {
			r.refusal = err
		}
	}
}

// sum adds up a figure over the rows in which the server was in a state.
func (r *run) sum(in state, figure func(row) int) (total int) {
	for i, state := range r.states {
		if state == in {
			total += figure(r.rows[i])
		}
	}
	return total
}
