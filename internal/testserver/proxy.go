package testserver

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// A Proxy passes connections on to a server. It can be slow, and can lose replies.
type Proxy struct {
	Addr string

	// CutReplies is how many replies are yet to be lost along with their connections.
	CutReplies atomic.Int64

	// MuteReplies is how many replies are yet to be lost in silence.
	MuteReplies atomic.Int64

	// Replies counts reads from the server, which are round trips if replies are small.
	Replies atomic.Int64

	// Connections counts the open connections.
	Connections atomic.Int64

	roundTrip    time.Duration
	stalledUntil atomic.Int64 // in Unix nanoseconds
}

// NewProxy starts a Proxy to the server at addr, which ends with the test.
func NewProxy(tb testing.TB, addr string) *Proxy { return NewSlowProxy(tb, addr, 0) }

// NewSlowProxy is NewProxy over a link that adds roundTrip to each exchange, and to connecting.
func NewSlowProxy(tb testing.TB, addr string, roundTrip time.Duration) *Proxy {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	p := &Proxy{Addr: l.Addr().String(), roundTrip: roundTrip}
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			wg.Go(func() { p.serve(tb.Context(), client, addr) })
		}
	})
	tb.Cleanup(func() {
		_ = l.Close()
		wg.Wait()
	})
	return p
}

// Stall holds up everything in both directions, for d from now. 0 ends that.
func (p *Proxy) Stall(d time.Duration) { p.stalledUntil.Store(time.Now().Add(d).UnixNano()) }

func (p *Proxy) serve(ctx context.Context, client net.Conn, addr string) {
	p.Connections.Add(1)
	defer p.Connections.Add(-1)
	defer client.Close()
	time.Sleep(p.roundTrip)
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer server.Close()
	ctx, end := context.WithCancel(ctx)
	defer end()
	go p.carry(server, client, end, func() (pass, cut bool) { return true, false })
	go p.carry(client, server, end, p.judgeReply)
	<-ctx.Done()
}

func (p *Proxy) judgeReply() (pass, cut bool) {
	if useOne(&p.CutReplies) {
		return false, true
	}
	p.Replies.Add(1)
	return !useOne(&p.MuteReplies), false
}

// carry copies what judge lets pass, half a round trip late, and calls end after the last.
func (p *Proxy) carry(to, from net.Conn, end func(), judge func() (pass, cut bool)) {
	type packet struct {
		data []byte
		due  time.Time
	}
	underWay := make(chan packet, 256)
	defer close(underWay)
	go func() {
		defer end()
		for next := range underWay {
			time.Sleep(time.Until(next.due))
			for time.Now().UnixNano() < p.stalledUntil.Load() {
				time.Sleep(10 * time.Millisecond)
			}
			_, _ = to.Write(next.data)
		}
	}()
	for buf := make([]byte, 64<<10); ; {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		pass, cut := judge()
		if cut {
			return
		}
		if pass {
			underWay <- packet{append([]byte(nil), buf[:n]...), time.Now().Add(p.roundTrip / 2)}
		}
	}
}

func useOne(counter *atomic.Int64) bool {
	n := counter.Load()
	return n > 0 && counter.CompareAndSwap(n, n-1)
}
