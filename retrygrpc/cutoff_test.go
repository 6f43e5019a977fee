package retrygrpc_test

import (
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retryquota/retryquota/retry"
	"github.com/retryquota/retryquota/retrygrpc"
)

// These tests pin the texts by which grpc-go tells that a stream was cut off.

func TestAnswerThatIsCutOffIsRetried(t *testing.T) {
	for name, row := range map[string]struct {
		body  string
		reset bool
	}{
		"no status":             {},
		"a message, no status":  {body: "\x00\x00\x00\x00\x00"},
		"half a message":        {body: "\x00\x00\x00\x00\x09ab"},
		"a message, then reset": {body: "\x00\x00\x00\x00\x00", reset: true},
	} {
		t.Run(name, func(t *testing.T) {
			proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				w.Header().Set("Content-Type", "application/grpc")
				_, _ = io.WriteString(w, row.body)
				w.(http.Flusher).Flush()
				if row.reset {
					panic(http.ErrAbortHandler)
				}
			}))
			proxy.Config.Protocols = new(http.Protocols)
			proxy.Config.Protocols.SetUnencryptedHTTP2(true)
			proxy.Start()
			t.Cleanup(proxy.Close)

			c := dial(t, proxy.Listener.Addr().String(), quick()...)
			wantStop(t, c.unary(t.Context(), retrygrpc.Repeatable()), codes.Internal, retry.AttemptsSpent, 3)
			wantStop(t, c.unary(t.Context()), codes.Internal, retry.NotReplayable, 1)
			wantStop(t, c.serverStream(t.Context(), retrygrpc.Repeatable()), codes.Internal, 0, 0) // it has had its headers
		})
	}
}

// resetting serves one HTTP/2 connection, on which it resets every stream with code. It returns the address.
func resetting(t *testing.T, code uint32) string {
	const prefaceLen, headers, rstStream, settings = 24, 1, 3, 4
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = io.CopyN(io.Discard, conn, prefaceLen)
		_, _ = conn.Write([]byte{0, 0, 0, settings, 0, 0, 0, 0, 0})
		for frame := make([]byte, 9); ; {
			if _, err := io.ReadFull(conn, frame); err != nil {
				return
			}
			length, kind, stream := binary.BigEndian.Uint32(frame)>>8, frame[3], frame[5:]
			_, _ = io.CopyN(io.Discard, conn, int64(length))
			if kind == headers {
				_, _ = conn.Write(binary.BigEndian.AppendUint32(append([]byte{0, 0, 4, rstStream, 0}, stream...), code))
			}
		}
	}()
	return l.Addr().String()
}

func TestResetIsRetried(t *testing.T) {
	const noError, internalError, cancel, inadequateSecurity = 0, 2, 8, 12
	bothKinds(t, func(t *testing.T, call caller) {
		for reset, code := range map[uint32]codes.Code{noError: codes.Internal, internalError: codes.Internal, cancel: codes.Canceled} {
			c := dial(t, resetting(t, reset), quick()...)
			wantStop(t, call(c, t.Context(), retrygrpc.Repeatable()), code, retry.AttemptsSpent, 3)
			wantStop(t, call(c, t.Context()), code, retry.NotReplayable, 1)
		}
		c := dial(t, resetting(t, inadequateSecurity), quick()...)
		wantStop(t, call(c, t.Context(), retrygrpc.Repeatable()), codes.PermissionDenied, 0, 0)
	})
}

func TestForwardedResetIsNotRetried(t *testing.T) {
	reset := dial(t, resetting(t, 0)).unary(t.Context())
	if class := retrygrpc.Classify(reset); class != retry.Transient {
		t.Fatalf("%v is %v", reset, class)
	}
	bothKinds(t, func(t *testing.T, call caller) {
		s := failing(reset)
		if err := call(dial(t, listen(t, s), quick()...), t.Context(), retrygrpc.Repeatable()); status.Code(err) != codes.Internal || s.requests() != 1 {
			t.Errorf("%d requests: %v", s.requests(), err)
		}
	})
}
