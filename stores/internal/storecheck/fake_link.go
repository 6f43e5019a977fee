package storecheck

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"
)

// A FakeLink connects a client inside a testing/synctest bubble to a real server. Its delays and
// the client's deadlines are in fake time. That stands still while a goroutine waits for the
// server, so a test gets the same timings on a busy machine as on an idle one.
type FakeLink struct {
	RoundTrip time.Duration

	// Down makes dials and every connection fail.
	Down atomic.Bool

	dials atomic.Int64 // numbers the connections, from 1

	// The connections up to these numbers have been reset, or silenced.
	resetUpTo, silencedUpTo atomic.Int64
}

// Reset breaks the connections that are open. The client learns that only by using them.
func (l *FakeLink) Reset() { l.resetUpTo.Store(l.dials.Load()) }

// Silence makes the connections that are open lose all that is sent, as when a host vanishes.
func (l *FakeLink) Silence() { l.silencedUpTo.Store(l.dials.Load()) }

// Dial connects to the server at addr, in one round trip.
func (l *FakeLink) Dial(_ context.Context, network, addr string) (net.Conn, error) {
	time.Sleep(l.RoundTrip)
	if l.Down.Load() {
		return nil, &net.OpError{Op: "dial", Net: network, Err: errors.New("connection refused")}
	}
	conn, err := net.Dial(network, addr)
	if err != nil {
		return nil, err
	}
	return &fakeConn{Conn: conn, link: l, number: l.dials.Add(1)}, nil
}

// A fakeConn is used by one goroutine at a time, which sends a request and then reads the reply.
type fakeConn struct {
	net.Conn
	link   *FakeLink
	number int64

	replyDue, readDeadline time.Time
}

func (c *fakeConn) isReset() bool  { return c.link.Down.Load() || c.number <= c.link.resetUpTo.Load() }
func (c *fakeConn) isSilent() bool { return c.number <= c.link.silencedUpTo.Load() }

func (c *fakeConn) Write(request []byte) (int, error) {
	c.replyDue = time.Now().Add(c.link.RoundTrip)
	if c.isReset() || c.isSilent() {
		return len(request), nil
	}
	return c.Conn.Write(request)
}

func (c *fakeConn) Read(reply []byte) (int, error) {
	time.Sleep(time.Until(c.replyDue))
	switch {
	case c.isSilent():
		time.Sleep(time.Until(c.readDeadline))
		return 0, &net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}
	case c.isReset():
		return 0, &net.OpError{Op: "read", Err: errors.New("connection reset by peer")}
	}
	return c.Conn.Read(reply)
}

func (c *fakeConn) SetDeadline(t time.Time) error { return c.SetReadDeadline(t) }

func (c *fakeConn) SetReadDeadline(t time.Time) error {
	c.readDeadline = t
	return nil
}

func (*fakeConn) SetWriteDeadline(time.Time) error { return nil }
