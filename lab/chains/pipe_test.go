package chains

import (
	"context"
	"net"
)

// A pipeListener connects without a socket. grpc-go's bufconn would not do for net/http: a read
// deadline that has been lifted can still fire, which cancels the next request.
type pipeListener struct {
	conns  chan net.Conn
	open   context.Context
	cancel context.CancelFunc
}

func newPipeListener() *pipeListener {
	open, cancel := context.WithCancel(context.Background())
	return &pipeListener{make(chan net.Conn), open, cancel}
}

func (l *pipeListener) Addr() net.Addr { return &net.UnixAddr{Name: "pipe"} }
func (l *pipeListener) Close() error   { l.cancel(); return nil }

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) dial(context.Context) (net.Conn, error) {
	client, server := net.Pipe()
	select {
	case l.conns <- server:
		return client, nil
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}
