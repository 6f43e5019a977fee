package testserver

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// A Proxy passes connections on to a server, and can lose its replies.
type Proxy struct {
	Addr string

	// CutReplies is how many replies are yet to be lost along with their connections.
	CutReplies atomic.Int64

	// MuteReplies is how many replies are yet to be lost in silence.
	MuteReplies atomic.Int64

	// Replies counts reads from the server, which are round trips if replies are small.
	Replies atomic.Int64
}

// NewProxy starts a Proxy to the server at addr, which ends with the test.
func NewProxy(tb testing.TB, addr string) *Proxy {
	l := listen(tb)
	p := &Proxy{Addr: l.Addr().String()}
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			wg.Go(func() { p.serve(tb, client, addr) })
		}
	})
	tb.Cleanup(func() {
		_ = l.Close()
		wg.Wait()
	})
	return p
}

func (p *Proxy) serve(tb testing.TB, client net.Conn, addr string) {
	defer client.Close()
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer server.Close()
	ended := make(chan struct{}, 2)
	go func() {
		_, _ = io.Copy(server, client)
		ended <- struct{}{}
	}()
	go func() {
		p.copyReplies(client, server)
		ended <- struct{}{}
	}()
	select {
	case <-ended:
	case <-tb.Context().Done():
	}
}

func (p *Proxy) copyReplies(client, server net.Conn) {
	buf := make([]byte, 64<<10)
	for {
		n, err := server.Read(buf)
		if err != nil || useOne(&p.CutReplies) {
			return
		}
		if p.Replies.Add(1); !useOne(&p.MuteReplies) {
			_, _ = client.Write(buf[:n])
		}
	}
}

func useOne(counter *atomic.Int64) bool {
	n := counter.Load()
	return n > 0 && counter.CompareAndSwap(n, n-1)
}
