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
	"testing/synctest"
	"time"

	"github.com/retryquota/retryquota/internal/testserver"
)

// A service is a server that numbers its connections from 0, as a balancer that deals them out
// to replicas in turn would.
type service struct {
	URL  string
	stop func()

	// connect makes a transport reach the service. It is nil for one on loopback.
	connect func(*http.Transport)

	conns, requests atomic.Int64

	silentBelow atomic.Int64 // connections with lower numbers send nothing any more
}

// A handler is told the numbers of its connection and its request.
type handler func(conn, request int64, w http.ResponseWriter, r *http.Request)

type connKey struct{}

// newService starts a service on loopback, with TLS.
func newService(t *testing.T, http2 bool, handshake time.Duration, h handler) *service {
	s, server := new(service), httptest.NewUnstartedServer(nil)
	server.Config, server.EnableHTTP2, server.Listener = s.server(t, http2, h), http2, &listener{server.Listener, s}
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		time.Sleep(handshake)
		return nil, nil
	}}
	server.StartTLS()
	s.URL, s.stop = server.URL, func() {
		server.CloseClientConnections()
		server.Close()
	}
	return s
}

// newServiceInMemory starts a service for testing/synctest, without TLS.
func newServiceInMemory(t *testing.T, http2 bool, h handler) *service {
	s, pipes := &service{URL: "http://service.test"}, testserver.NewPipeListener()
	server := s.server(t, http2, h)
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(!http2)
	server.Protocols.SetUnencryptedHTTP2(http2)
	go func() { _ = server.Serve(&listener{pipes, s}) }()
	s.connect = func(base *http.Transport) {
		base.Proxy, base.DialContext, base.Protocols = nil, pipes.Dial, server.Protocols
	}
	s.stop = func() {
		synctest.Wait()
		_ = server.Close()
		time.Sleep(time.Minute) // net/http lingers over some connections
	}
	return s
}

func (s *service) server(t *testing.T, http2 bool, h handler) *http.Server {
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if (r.ProtoMajor == 2) != http2 {
				t.Errorf("a request came by %s", r.Proto)
			}
			h(r.Context().Value(connKey{}).(int64), s.requests.Add(1), w, r)
		}),
		ErrorLog: log.New(io.Discard, "", 0),
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			if secure, ok := c.(*tls.Conn); ok {
				c = secure.NetConn()
			}
			return context.WithValue(ctx, connKey{}, c.(*conn).number)
		},
	}
}

// configure lets base call the service.
func (s *service) configure(base *http.Transport) {
	base.TLSClientConfig = trusting.Clone()
	if s.connect != nil {
		s.connect(base)
	}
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
