//go:build unix

package clients

import (
	"bytes"
	"net"
	"sync/atomic"
	"testing"
	"time"
)

// A fault is what happens to one message that a client sends.
type fault string

const (
	cutBefore fault = "cut before" // the server never gets it
	cutAfter  fault = "cut after"  // the server acts on it, but the reply is lost
	lateReply fault = "late reply" // the reply comes after lateBy

	lateBy = 200 * time.Millisecond
)

// A cutter is a proxy with one fault.
type cutter struct {
	addr      string
	fault     fault
	countdown atomic.Int64 // of messages, until the fault
	hitCommit atomic.Bool
	open      atomic.Int64 // connections
}

// newCutter starts a proxy to server, whose nth message meets f.
func newCutter(t *testing.T, server string, f fault, nth int) *cutter {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	c := &cutter{addr: l.Addr().String(), fault: f}
	c.countdown.Store(int64(nth))
	go func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			go c.serve(client, server)
		}
	}()
	return c
}

func (c *cutter) hit() bool { return c.countdown.Load() <= 0 }

func (c *cutter) serve(client net.Conn, addr string) {
	c.open.Add(1)
	defer c.open.Add(-1)
	defer client.Close()
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer server.Close()

	var spoilReply atomic.Bool
	go func() {
		defer client.Close()
		relay(client, server, func([]byte) bool {
			if !spoilReply.Swap(false) {
				return true
			}
			if c.fault == lateReply {
				time.Sleep(lateBy)
			}
			return c.fault == lateReply
		})
	}()
	relay(server, client, func(message []byte) bool {
		if c.countdown.Add(-1) != 0 {
			return true
		}
		c.hitCommit.Store(bytes.Contains(bytes.ToUpper(message), []byte("COMMIT")))
		spoilReply.Store(true)
		return c.fault != cutBefore
	})
}

// relay copies until a connection ends, or pass returns false.
func relay(to, from net.Conn, pass func([]byte) bool) {
	for buf := make([]byte, 64<<10); ; {
		n, err := from.Read(buf)
		if err != nil || !pass(buf[:n]) {
			return
		}
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}
