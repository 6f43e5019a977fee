package conns

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

type portConn struct {
	net.Conn
	port int
}

func (c portConn) LocalAddr() net.Addr { return &net.TCPAddr{Port: c.port} }
func (portConn) RemoteAddr() net.Addr  { return nil }

type outcome int

const (
	works outcome = iota
	fails
	timesOut
	breaks
)

// A pool stands in for net/http.
type pool struct {
	Tracker
	proto int
	used  map[int]bool
}

func newPool(proto int) *pool { return &pool{proto: proto, used: map[int]bool{}} }

func get(host string) *http.Request {
	return &http.Request{Method: http.MethodGet, URL: &url.URL{Host: host}}
}

// start gives a the connection with that port.
func (p *pool) start(a Attempt, port int) Attempt {
	if trace := httptrace.ContextClientTrace(a.Trace(context.Background())); trace != nil {
		trace.GotConn(httptrace.GotConnInfo{Conn: portConn{port: port}, Reused: p.used[port]})
		trace.WroteHeaders()
	}
	p.used[port] = !a.CarriesClose
	return a
}

func (p *pool) end(a Attempt, o outcome) {
	switch o {
	case timesOut:
		time.Sleep(time.Second)
		a.Unanswered(context.Background(), context.DeadlineExceeded)
	case breaks:
		a.Unanswered(context.Background(), io.EOF)
	default:
		a.Answered(&http.Response{ProtoMajor: p.proto}, o == fails)
	}
}

// send makes a GET over a connection for each outcome, and counts those that retire it.
func (p *pool) send(port int, outcomes ...outcome) (retired int) {
	for _, o := range outcomes {
		a := p.start(p.Begin(get("a"), 0, true, nil), port)
		p.end(a, o)
		if a.CarriesClose {
			retired++
		}
	}
	return retired
}

func TestWhatRetiresAConnection(t *testing.T) {
	for _, tt := range []struct {
		reason   string
		proto    int
		outcomes []outcome
		want     int
	}{
		{"the first failure only starts the tracing", 1, []outcome{fails, fails, works}, 0},
		{"two more in a row", 1, []outcome{fails, fails, fails, works}, 1},
		{"a success comes between", 2, []outcome{fails, fails, works, fails, works, fails, works}, 0},
		{"a closing connection is not retired again", 2, []outcome{fails, fails, fails, fails, works}, 1},
		{"a first timeout", 2, []outcome{works, timesOut, works}, 1},
		{"a first timeout, before the protocol is known", 2, []outcome{timesOut, works}, 1},
		{"the timeout of the request that retired it", 2, []outcome{works, timesOut, timesOut, works}, 1},
		{"a timeout that is traced", 2, []outcome{fails, works, timesOut, works}, 1},
		{"HTTP/1 drops a connection that timed out", 1, []outcome{works, timesOut, timesOut, works}, 0},
		{"net/http drops a broken connection", 2, []outcome{fails, breaks, breaks, works}, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			if got := newPool(tt.proto).send(1, tt.outcomes...); got != tt.want {
				t.Errorf("%s: %d retirements, want %d", tt.reason, got, tt.want)
			}
		})
	}
}

func TestFailuresBelongToOneConnection(t *testing.T) {
	p := newPool(1)
	if p.send(1, fails)+p.send(2, fails)+p.send(3, fails)+p.send(4, works) != 0 {
		t.Error("one failure on each connection retired one")
	}
	if p.send(2, fails, works) != 1 {
		t.Error("the success of another connection ended the run")
	}
	if p.send(2, fails, fails, works) != 1 {
		t.Error("a new connection was taken for the closed one whose port it has")
	}
}

func TestSlowRequestOnALiveConnection(t *testing.T) {
	for _, first := range []outcome{works, fails} { // which decides whether the slow request is traced
		synctest.Test(t, func(t *testing.T) {
			p := newPool(2)
			p.send(1, first)
			slow := p.start(p.Begin(get("a"), 0, true, nil), 1)
			time.Sleep(time.Millisecond)
			p.send(1, works)
			p.end(slow, timesOut)
			if p.send(1, works) != 0 {
				t.Errorf("traced %v: the connection was retired", slow.NeedsTrace())
			}
		})
	}
}

func TestTimeoutsOfOneSilenceRetireOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(2)
		p.send(1, works)
		first, second := p.Begin(get("a"), 0, true, nil), p.Begin(get("a"), 0, true, nil)
		p.end(first, timesOut)
		retired := p.send(1, breaks)
		p.end(second, timesOut)
		if retired += p.send(2, works); retired != 1 {
			t.Errorf("%d retirements", retired)
		}
	})
}

func TestCloseThatWasNeverWrittenRetiresNothing(t *testing.T) {
	p := newPool(2)
	p.send(1, fails, fails, fails)
	a := p.Begin(get("a"), 0, true, nil)
	httptrace.ContextClientTrace(a.Trace(t.Context())).GotConn(httptrace.GotConnInfo{Conn: portConn{port: 1}, Reused: true})
	a.Unanswered(t.Context(), context.Canceled)
	if a.HasRetired() {
		t.Error("a retirement is reported")
	}
	if p.send(1, fails, works) != 1 {
		t.Error("the connection can no longer be retired")
	}
}

func TestFailureBeforeCloseHasLandedDoesNotRetireTheSuccessor(t *testing.T) {
	p := newPool(2)
	p.send(1, fails, fails, fails)
	closing := p.Begin(get("a"), 0, true, nil)
	p.send(1, fails)
	p.end(p.start(closing, 1), fails)
	if p.send(2, works) != 0 {
		t.Error("the new connection was retired")
	}
}

type http2Conn struct{ portConn }

func (http2Conn) ConnectionState() tls.ConnectionState {
	return tls.ConnectionState{NegotiatedProtocol: "h2"}
}

func TestGateClosesBeforeTheFirstResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, gates := newPool(2), new(Gates)
		p.end(p.Begin(get("a"), 0, true, gates), timesOut)
		a := p.Begin(get("a"), 0, true, gates)
		httptrace.ContextClientTrace(a.Trace(t.Context())).GotConn(httptrace.GotConnInfo{Conn: http2Conn{}, Reused: true})
		if !gates.byHost["a"].isClosed() {
			t.Error("the gate is open")
		}
	})
}

func TestGatesAreBoundedAndFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var gates Gates
		for host := range 2 * maxGates {
			gates.noteFailure(strconv.Itoa(host))
		}
		if n := len(gates.byHost); n > maxGates {
			t.Errorf("%d gates", n)
		}
		gates.noteFailure("a")
		if gates.passageTo("a") == nil {
			t.Error("a host that has just failed has no gate")
		}
		time.Sleep(forgetAfter + time.Second)
		if gates.passageTo("a") != nil || gates.inUse.Load() {
			t.Error("the gate outlives the trouble")
		}
	})
}

func TestWhichRequestCarriesClose(t *testing.T) {
	const large = smallBody + 1
	upgrade, connect := get("a"), get("a")
	upgrade.Header, connect.Method = http.Header{"Upgrade": {"websocket"}}, http.MethodConnect
	for _, tt := range []struct {
		reason           string
		proto            int
		failedSize, size int64
		req              *http.Request
		repeatable, want bool
	}{
		{"a small body is written in time", 1, 0, smallBody, get("a"), false, true},
		{"a large one may be reset", 1, large, large, get("a"), false, false},
		{"so may one of unknown size", 1, large, -1, get("a"), false, false},
		{"it can be repeated, and its kind is failing", 1, large, large, get("a"), true, true},
		{"it can be repeated, but is a bystander", 1, 0, large, get("a"), true, false},
		{"HTTP/2 resets nothing", 2, 0, -1, get("a"), false, true},
		{"another host", 1, 0, 0, get("b"), true, false},
		{"a WebSocket", 1, 0, 0, upgrade, true, false},
		{"a tunnel", 2, 0, 0, connect, true, false},
	} {
		p := newPool(tt.proto)
		for range 3 {
			p.end(p.start(p.Begin(get("a"), tt.failedSize, true, nil), 1), fails)
		}
		if got := p.Begin(tt.req, tt.size, tt.repeatable, nil).CarriesClose; got != tt.want {
			t.Errorf("%s: got %v", tt.reason, got)
		}
		if next := p.Begin(get("a"), 0, true, nil).CarriesClose; next == tt.want {
			t.Errorf("%s: the next GET has %v too", tt.reason, next)
		}
	}
}

func TestBudget(t *testing.T) {
	const flat = burst + 10*perSecond
	for _, tt := range []struct {
		reason      string
		proto       int
		sick, other []outcome // of two connections, every 10 ms for 10 s
		least, most int
	}{
		{"an outage", 1, []outcome{fails, fails, fails}, nil, flat - 1, flat},
		{"an outage over HTTP/2", 2, []outcome{fails, fails, fails}, nil, flat/http2Cost - 1, flat / http2Cost},
		{"another connection always works", 1, []outcome{fails, fails, fails}, []outcome{works, works}, 990, 1000},
		{"over HTTP/2 that earns nothing", 2, []outcome{fails, fails, fails}, []outcome{works, works}, flat/http2Cost - 1, flat / http2Cost},
		{"failures come and go", 1, []outcome{fails, fails, fails}, []outcome{works, works, works, fails, works}, flat - 1, flat + 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			p, retired := newPool(tt.proto), 0
			for range 1000 {
				retired += p.send(1, tt.sick...) + p.send(2, tt.other...)
				time.Sleep(10 * time.Millisecond)
			}
			if retired < tt.least || retired > tt.most {
				t.Errorf("%s: %d retirements, want %d to %d", tt.reason, retired, tt.least, tt.most)
			}
		})
	}
}

func TestMemoryIsBoundedAndFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(1)
		for port := range 3 * maxConns {
			p.send(port, fails)
		}
		if n := len(p.conns); n == 0 || n > maxConns {
			t.Errorf("%d connections are remembered", n)
		}
		time.Sleep(forgetAfter + time.Second)
		p.send(1, works)
		if a := p.Begin(get("a"), 0, true, nil); p.conns != nil || a.NeedsTrace() {
			t.Error("the tracing goes on")
		}
	})
}
