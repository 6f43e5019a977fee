package testserver

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
)

// A PipeListener accepts the connections that its Dial makes in memory, so it works under
// testing/synctest. It refuses them once it is closed.
//
// grpc-go's bufconn would not do for net/http. A read deadline that has been lifted can still fire,
// and its timers for deadlines in the past can crash the race detector.
type PipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
	dials  atomic.Int32
}

// NewPipeListener returns a listener that is open.
func NewPipeListener() *PipeListener {
	return &PipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

// Dial suits http.Transport's DialContext, and ignores its arguments.
func (l *PipeListener) Dial(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	select {
	case l.conns <- server:
		return portConn{client, l.dials.Add(1)}, nil
	case <-l.closed:
		return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	}
}

// Accept implements net.Listener.
func (l *PipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

// Close implements net.Listener.
func (l *PipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

// Addr implements net.Listener.
func (*PipeListener) Addr() net.Addr { return &net.UnixAddr{Name: "pipe"} }

// A portConn has a local address of its own, as a socket does.
type portConn struct {
	net.Conn
	port int32
}

func (c portConn) LocalAddr() net.Addr { return &net.TCPAddr{Port: int(c.port)} }
