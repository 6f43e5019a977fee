package main

import (
	"net"
	"net/http"
	"sync/atomic"
)

type state string

const (
	healthy state = "healthy"
	stopped state = "RESTART" // nothing listens on the port
	failing state = "503"
)

// A server is an http.Server that keeps its port from one start to the next.
type server struct {
	addr    string
	running *http.Server
	failing atomic.Bool
}

func (s *server) become(next state) error {
	s.failing.Store(next == failing)
	if next == stopped {
		s.stop()
		return nil
	}
	if s.running != nil {
		return nil
	}
	listener, err := net.Listen("tcp", s.addr)
	if err != nil {
		return err
	}
	s.addr, s.running = listener.Addr().String(), &http.Server{Handler: s}
	go s.running.Serve(listener) //nolint:errcheck // it ends with ErrServerClosed
	return nil
}

func (s *server) stop() {
	if s.running != nil {
		_ = s.running.Close()
		s.running = nil
	}
}

func (s *server) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	if s.failing.Load() {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}
