package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
)

// A fault is what the services do with a request.
type fault int32

const (
	none fault = iota
	down       // like unavailable, but it spares no request, so retries are held
	unavailable
	throttled
	notFound
	aborted
	silent
	silentAfterHeaders
)

// cycle is the order in which faults come and go.
var cycle = []fault{none, down, down, none, unavailable, notFound, throttled, none, aborted, none, silent, silentAfterHeaders, none}

// services are an HTTP server and a gRPC server that have the same fault.
type services struct {
	health.UnimplementedHealthServer

	http     *httptest.Server
	grpc     *grpc.Server
	grpcAddr string

	fault     atomic.Int32
	httpConns atomic.Int64
}

func startServices() *services {
	s := &services{grpc: grpc.NewServer()}
	s.http = httptest.NewUnstartedServer(s)
	s.http.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		s.httpConns.Add(map[http.ConnState]int64{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	s.http.Start()

	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	s.grpcAddr = listener.Addr().String()
	health.RegisterHealthServer(s.grpc, s)
	go func() { _ = s.grpc.Serve(listener) }()
	return s
}

// draw returns the fault that one request meets.
func (s *services) draw() fault {
	f := fault(s.fault.Load())
	if f != down && rand.IntN(4) == 0 {
		return none
	}
	return f
}

func (s *services) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	switch s.draw() {
	case none:
		fmt.Fprint(w, "{}")
	case down, unavailable:
		http.Error(w, "{}", http.StatusServiceUnavailable)
	case throttled:
		http.Error(w, "{}", http.StatusTooManyRequests)
	case notFound:
		http.Error(w, "{}", http.StatusNotFound)
	case aborted:
		panic(http.ErrAbortHandler)
	case silentAfterHeaders:
		w.WriteHeader(http.StatusBadGateway)
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	case silent:
		<-r.Context().Done()
	}
}

func (s *services) Check(ctx context.Context, _ *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	code := codes.OK
	switch s.draw() {
	case none:
	case down, unavailable, aborted:
		code = codes.Unavailable
	case throttled:
		_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", "5"))
		code = codes.ResourceExhausted
	case notFound:
		code = codes.NotFound
	case silentAfterHeaders:
		_ = grpc.SendHeader(ctx, nil)
		fallthrough
	case silent:
		<-ctx.Done()
		code = status.FromContextError(ctx.Err()).Code()
	}
	return new(health.HealthCheckResponse), status.Error(code, "")
}

func (s *services) Watch(req *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	resp, err := s.Check(stream.Context(), req)
	if err != nil {
		return err
	}
	return stream.Send(resp)
}

// fetch makes one HTTP request, with a body that can be sent again.
func (s *services) fetch(ctx context.Context, client *http.Client) error {
	body := io.NewSectionReader(strings.NewReader("payload"), 0, 7)
	resp, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodPut, s.http.URL, body)))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return retry.Mark(errors.New(resp.Status), retry.Transient)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}

// watch reads a server stream to its end.
func watch(ctx context.Context, client health.HealthClient) {
	stream, err := client.Watch(ctx, new(health.HealthCheckRequest))
	for err == nil {
		_, err = stream.Recv()
	}
}
