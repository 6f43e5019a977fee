package retryhttp_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retryhttp"
)

// A fault sets up base, and a loopback server that misbehaves. It returns the URL to ask for.
type fault func(t *testing.T, base *http.Transport) string

// listen serves each connection with script, and then closes it.
func listen(t *testing.T, script func(*net.TCPConn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { conn.Close() })
			wg.Go(func() {
				defer conn.Close()
				script(conn.(*net.TCPConn))
			})
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		wg.Wait()
	})
	return listener.Addr().String()
}

// closedPort returns an address that was listened on a moment ago.
func closedPort() string {
	server := httptest.NewServer(nil)
	server.Close()
	return server.Listener.Addr().String()
}

func drain(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, conn) }

// replying reads an HTTP/1 request, and writes reply.
func replying(reply string) func(*net.TCPConn) {
	return func(conn *net.TCPConn) {
		if req, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			_, _ = io.Copy(io.Discard, req.Body)
			_, _ = io.WriteString(conn, reply)
		}
	}
}

func reset(conn *net.TCPConn) {
	_, _ = conn.Read(make([]byte, 1))
	_ = conn.SetLinger(0)
}

func direct(scheme string, script func(*net.TCPConn)) fault {
	return func(t *testing.T, _ *http.Transport) string { return scheme + "://" + listen(t, script) }
}

func proxied(scheme string, script func(*net.TCPConn)) fault {
	return func(t *testing.T, base *http.Transport) string {
		base.Proxy = http.ProxyURL(&url.URL{Scheme: scheme, Host: listen(t, script)})
		return "https://" + closedPort()
	}
}

func socks(reply byte) fault {
	return proxied("socks5", func(conn *net.TCPConn) {
		_, _ = conn.Write([]byte{5, 0, 5, reply, 0, 1, 0, 0, 0, 0, 0, 0})
		drain(conn)
	})
}

const (
	frameData, frameHeaders, frameReset, frameSettings, frameGoAway = 0, 1, 3, 4, 7
	codeInternal, codeRefusedStream, codeCalm, codeHTTP11Required   = 2, 7, 11, 13
)

const clientPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

func frame(kind byte, stream uint32, words ...uint32) []byte {
	b := binary.BigEndian.AppendUint32([]byte{0, 0, byte(4 * len(words)), kind, 0}, stream)
	for _, word := range words {
		b = binary.BigEndian.AppendUint32(b, word)
	}
	return b
}

// overHTTP2 reads a request, writes frames, and ends the connection unless there are none.
func overHTTP2(frames ...[]byte) fault {
	return func(t *testing.T, base *http.Transport) string {
		base.Protocols, base.DisableKeepAlives = new(http.Protocols), true // so that each request is stream 1
		base.Protocols.SetUnencryptedHTTP2(true)
		return "http://" + listen(t, func(conn *net.TCPConn) {
			_, err := io.CopyN(io.Discard, conn, int64(len(clientPreface)))
			_, _ = conn.Write(frame(frameSettings, 0))
			for ended := false; err == nil && !ended; {
				var head [9]byte
				_, _ = io.ReadFull(conn, head[:])
				_, err = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head[:])>>8))
				ended = head[3] <= frameHeaders && head[4]&1 != 0 || head == [9]byte{}
			}
			for _, f := range frames {
				_, _ = conn.Write(f)
			}
			if len(frames) > 0 {
				_ = conn.CloseWrite()
			}
			drain(conn)
		})
	}
}

func overTLS(config *tls.Config, trusted bool) fault {
	return func(t *testing.T, base *http.Transport) string {
		server := httptest.NewUnstartedServer(http.NotFoundHandler())
		server.TLS, server.Config.ErrorLog = config, log.New(io.Discard, "", 0)
		server.StartTLS()
		t.Cleanup(server.Close)
		if trusted {
			base.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig
		}
		return server.URL
	}
}

func (f fault) with(change func(*http.Transport)) fault {
	return func(t *testing.T, base *http.Transport) string {
		change(base)
		return f(t, base)
	}
}

// A verdict says which requests are sent again after a fault.
type verdict int

const (
	hopeless verdict = iota // none
	broken                  // idempotent ones
	unsent                  // all
	bodyCut                 // all under Do, which reads the body; none by a Transport, which has returned
)

const brief = 20 * time.Millisecond

var faults = map[string]struct {
	fault fault
	want  verdict
}{
	"refused":               {func(*testing.T, *http.Transport) string { return "http://" + closedPort() }, unsent},
	"reset":                 {direct("http", reset), broken},
	"closed":                {direct("http", replying("")), broken},
	"cut in the status":     {direct("http", replying("HTTP/1.1 2")), broken},
	"cut in a header":       {direct("http", replying("HTTP/1.1 200 OK\r\nConte")), broken},
	"cut after a header":    {direct("http", replying("HTTP/1.1 200 OK\r\nA: b\r\n")), broken},
	"cut in the body":       {direct("http", replying("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc")), bodyCut},
	"cut in a chunk":        {direct("http", replying("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\nabc")), bodyCut},
	"cut before a trailer":  {direct("http", replying("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n")), bodyCut},
	"cut in a trailer":      {direct("http", replying("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nSum: 1")), bodyCut},
	"cut in the version":    {direct("http", replying("HTTP/1.")), broken},
	"cut after the version": {direct("http", replying("HTTP/1.1 ")), broken},
	"invalid port":          {func(*testing.T, *http.Transport) string { return "http://127.0.0.1:99999" }, hopeless},
	"SSH":                   {direct("http", replying("SSH-2.0-OpenSSH_9.2\r\n")), hopeless},
	"SSH with a comment":    {direct("http", replying("SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n")), hopeless},
	"SMTP":                  {direct("http", replying("220 250 ready\r\n")), hopeless},
	"HTTP2 to HTTP1":        {direct("http", replying(string(frame(frameSettings, 0)))), hopeless},
	"silent":                {direct("http", drain).with(func(b *http.Transport) { b.ResponseHeaderTimeout = brief }), broken},

	"TLS reset":   {direct("https", reset), unsent},
	"TLS closed":  {direct("https", func(c *net.TCPConn) { _ = c.CloseWrite(); drain(c) }), unsent},
	"TLS silent":  {direct("https", drain).with(func(b *http.Transport) { b.TLSHandshakeTimeout = brief }), unsent},
	"TLS trouble": {overTLS(&tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return nil, io.EOF }}, true), unsent},
	"TLS to a plain port": {direct("https", func(c *net.TCPConn) {
		_, _ = io.WriteString(c, "HTTP/1.1 400 Bad Request\r\n\r\n")
		drain(c)
	}), hopeless},
	"TLS untrusted":             {overTLS(nil, false), hopeless},
	"TLS too old":               {overTLS(&tls.Config{MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS10}, true), hopeless},
	"TLS wants our certificate": {overTLS(&tls.Config{ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12}, true), hopeless},

	"proxy reset":           {proxied("http", reset), unsent},
	"proxy closed":          {proxied("http", replying("")), unsent},
	"proxy 502":             {proxied("http", replying("HTTP/1.1 502 Bad Gateway\r\n\r\n")), unsent},
	"proxy 503":             {proxied("http", replying("HTTP/1.1 503 Service Unavailable\r\n\r\n")), unsent},
	"proxy 504":             {proxied("http", replying("HTTP/1.1 504 Gateway Time-out\r\n\r\n")), unsent},
	"proxy 407":             {proxied("http", replying("HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")), hopeless},
	"SOCKS closed":          {proxied("socks5", func(c *net.TCPConn) { _ = c.CloseWrite(); drain(c) }), unsent},
	"SOCKS failure":         {socks(1), unsent},
	"SOCKS forbids":         {socks(2), hopeless},
	"SOCKS finds no net":    {socks(3), unsent},
	"SOCKS finds no host":   {socks(4), unsent},
	"SOCKS is refused":      {socks(5), unsent},
	"SOCKS runs out of TTL": {socks(6), unsent},

	"HTTP2 reset":           {overHTTP2(frame(frameReset, 1, codeInternal)), broken},
	"HTTP2 refused stream":  {overHTTP2(frame(frameReset, 1, codeRefusedStream)), unsent},
	"HTTP2 wants HTTP1":     {overHTTP2(frame(frameReset, 1, codeHTTP11Required)), hopeless},
	"HTTP2 GOAWAY after":    {overHTTP2(frame(frameGoAway, 0, 1, 0)), broken},
	"HTTP2 GOAWAY before":   {overHTTP2(frame(frameGoAway, 0, 0, 0)), unsent},
	"HTTP2 GOAWAY at once":  {overHTTP2(frame(frameGoAway, 0, 0, codeCalm)), unsent},
	"HTTP2 closed":          {overHTTP2(nil), broken},
	"HTTP2 protocol broken": {overHTTP2(frame(frameData, 0)), broken},
	"HTTP2 lost": {overHTTP2().with(func(b *http.Transport) {
		b.HTTP2 = &http.HTTP2Config{SendPingTimeout: 5 * brief, PingTimeout: brief}
	}), broken},
}

// Each fault gets the same class from Do over a plain client, from smithy-go's client, and
// from a Transport.
func TestNetworkFaults(t *testing.T) {
	for name, tt := range faults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base := new(http.Transport)
			target := tt.fault(t, base)
			request := func(method string) *http.Request {
				// Without GetBody, net/http does not resend it by itself.
				req, _ := http.NewRequestWithContext(t.Context(), method, target, io.NewSectionReader(strings.NewReader("payload"), 0, 7))
				return req
			}
			want := retry.Transient
			if tt.want == hopeless {
				want = retry.Fatal
			}
			err := send(&http.Client{Transport: base}, request("PUT")).err
			if got := retry.Classify(err); err == nil || got != want {
				t.Fatalf("%v is %v", err, got)
			}
			// smithy-go calls every failure to send a connection error, which only TLS overrules.
			if got := retry.Classify(&smithyhttp.RequestSendError{Err: err}); got != want && strings.HasPrefix(name, "TLS") {
				t.Errorf("from smithy-go, %v is %v", err, got)
			}

			for kind, base := range map[string]http.RoundTripper{"directly": base, "behind a wrapper": roundTripFunc(base.RoundTrip)} {
				for method, retried := range map[string]bool{"PUT": tt.want == broken || tt.want == unsent, "POST": tt.want == unsent} {
					if attempts, err := countAttempts(base, request(method)); err == nil || attempts != map[bool]int{false: 1, true: 3}[retried] {
						t.Errorf("%s %s: %d attempts, and %v", method, kind, attempts, err)
					}
				}
			}
		})
	}
}

// net/http reports only the wording of a proxy's answer to CONNECT, but the default base sees its status.
func TestProxyWithItsOwnWording(t *testing.T) {
	for answer, want := range map[string]int{
		"500 Unable to connect": 3, "502 Proxy Error": 3, "503 no healthy upstream": 3, "503 ": 3, "503": 3, "503 Blocked": 3,
		"403 Forbidden": 1, "403 Zugriff verweigert": 1, "407 authenticationrequired": 1,
		"404 Not Found": 1, "501 Not Implemented": 1, "is not HTTP": 1,
	} {
		shared := new(http.Transport)
		setDefaultTransport(t, shared)
		target := proxied("http", replying("HTTP/1.1 "+answer+"\r\n\r\n"))(t, shared)
		for _, method := range []string{"GET", "POST"} {
			req, _ := http.NewRequestWithContext(t.Context(), method, target, nil)
			if attempts, err := countAttempts(nil, req); attempts != want {
				t.Errorf("%s, answered %q: %d attempts, and %v", method, answer, attempts, err)
			}
		}
	}
}

func countAttempts(base http.RoundTripper, req *http.Request) (attempts int, err error) {
	got := send(&http.Client{Transport: retryhttp.NewTransport(base, quickly, func(o *retryhttp.Options) {
		o.Admit = func(*http.Request) error { attempts++; return nil }
	})}, req)
	return attempts, got.err
}

func quickly(o *retryhttp.Options) {
	o.Retryer = func(string) *retry.Standard { return retry.NewStandard(noBackoff) }
}
