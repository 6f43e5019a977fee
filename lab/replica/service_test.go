package replica

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"
)

// A service is a loopback server with TLS. It numbers its connections from 0, as
// a balancer that deals them out to replicas in turn would.
type service struct {
	*httptest.Server
	conns, requests atomic.Int64

	silentBelow atomic.Int64 // connections with lower numbers send nothing any more
}

// A handler is told the numbers of its connection and its request.
type handler func(conn, request int64, w http.ResponseWriter, r *http.Request)

type connKey struct{}

func newService(t *testing.T, http2 bool, handshake time.Duration, h handler) *service {
	s := new(service)
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if (r.ProtoMajor == 2) != http2 {
			t.Errorf("a request came by %s", r.Proto)
		}
		h(r.Context().Value(connKey{}).(int64), s.requests.Add(1), w, r)
	}))
	s.EnableHTTP2, s.Listener = http2, &listener{s.Listener, s}
	s.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		time.Sleep(handshake)
		return nil, nil
	}}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Config.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, c.(*tls.Conn).NetConn().(*conn).number)
	}
	s.StartTLS()
	return s
}

func (s *service) stop() {
	s.CloseClientConnections()
	s.Close()
}

type listener struct {
	net.Listener
	service *service
}

func (l *listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &conn{c, l.service, l.service.conns.Add(1) - 1}, nil
}

type conn struct {
	net.Conn
	service *service
	number  int64
}

func (c *conn) Write(p []byte) (int, error) {
	if c.number < c.service.silentBelow.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

// answer gives a response that the AWS SDK can read too.
func answer(w http.ResponseWriter, status int) {
	w.WriteHeader(status)
	if status == http.StatusOK {
		_, _ = io.WriteString(w, "{}")
	} else {
		_, _ = io.WriteString(w, `{"__type":"ServiceUnavailable"}`)
	}
}
