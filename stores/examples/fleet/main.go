// Fleet starts many short-lived processes during an outage, and counts the requests that
// they send: first with a quota in each process, then with one quota on Redis. Then it has
// them share a window.
//
//	go run ./stores/examples/fleet -redis localhost:6379
//
// It writes a few keys under "retryquota:1:", which expire by themselves.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
	"github.com/retryquota/retryquota/stores/redisstore"
	"github.com/retryquota/retryquota/window"
)

const (
	callsPerProcess = 5
	windowLimit     = 60

	// job tells a process that it is a worker. It holds a mode, a key and a URL.
	job = "FLEET_JOB"
	// server carries a URL's password to workers without showing it in their arguments.
	server = "FLEET_REDIS"
)

func main() {
	addr := flag.String("redis", os.Getenv(server), "the Redis or Valkey server, as `host:port` or a redis:// URL")
	processes := flag.Int("processes", 40, "how many processes to start in each run")
	flag.Parse()
	log.SetFlags(0)
	if *addr == "" || *processes < 1 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(*addr, *processes); err != nil {
		log.Fatal(err)
	}
}

func run(addr string, processes int) error {
	if !strings.Contains(addr, "://") {
		addr = "redis://" + addr
	}
	options, err := redis.ParseURL(addr)
	if err != nil {
		return errors.New("-redis is neither host:port nor a redis:// URL") // err would show the password
	}
	client := redis.NewClient(options)
	defer client.Close()

	if fields := strings.Fields(os.Getenv(job)); len(fields) == 3 {
		return work(client, fields[0], fields[1], fields[2])
	}
	if err := client.Ping(context.Background()).Err(); err != nil {
		return fmt.Errorf("no server at %s: %w", options.Addr, err)
	}
	fmt.Printf("%d processes make %d calls each, %d in all.\n", processes, callsPerProcess, processes*callsPerProcess)
	for _, scene := range []struct {
		mode, title string
		status      int
	}{
		{"local", "outage, a quota in each process", http.StatusServiceUnavailable},
		{"quota", "outage, one quota for the fleet", http.StatusServiceUnavailable},
		{"window", fmt.Sprintf("healthy, one window of %d an hour", windowLimit), http.StatusOK},
	} {
		requests, err := launch(addr, scene.mode, scene.status, processes)
		if err != nil {
			return err
		}
		fmt.Printf("%-35s %5d requests\n", scene.title+":", requests)
	}
	return nil
}

// launch runs workers against a loopback service, and returns the requests that it saw.
func launch(addr, mode string, status, processes int) (int64, error) {
	var requests atomic.Int64
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.WriteHeader(status)
	}))
	defer service.Close()
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	env := append(os.Environ(), server+"="+addr, job+"="+mode+" example-"+rand.Text()+" "+service.URL)

	var wg sync.WaitGroup
	errs, running := make([]error, processes), make(chan struct{}, 8)
	for i := range processes {
		running <- struct{}{}
		wg.Go(func() {
			worker := exec.Command(self)
			worker.Env, worker.Stderr = env, os.Stderr
			errs[i] = worker.Run()
			<-running
		})
	}
	wg.Wait()
	return requests.Load(), errors.Join(errs...)
}

// work is the life of one process.
func work(client *redis.Client, mode, key, url string) error {
	// Holding would have each process wait for the outage to end, and this one never does.
	retryOptions := []func(*retry.StandardOptions){func(o *retry.StandardOptions) { o.MaxHold = 0 }}
	options := retryhttp.Options{Retryer: func(string) *retry.Standard { return retry.NewStandard(retryOptions...) }}
	switch mode {
	case "quota":
		quota := redisstore.NewQuota(client, key)
		defer quota.Close()
		retryOptions = append(retryOptions, func(o *retry.StandardOptions) { o.RateLimiter = quota })
	case "window":
		limiter, err := window.New(redisstore.New(client), windowLimit, time.Hour)
		if err != nil {
			return err
		}
		options.Admit = func(req *http.Request) error { return limiter.Wait(req.Context(), key, 1) }
	}
	service := &http.Client{Transport: retryhttp.NewTransport(nil, func(o *retryhttp.Options) { *o = options })}
	for range callsPerProcess {
		if resp, err := service.Get(url); err == nil { // failures are the point here
			resp.Body.Close()
		}
	}
	return nil
}
