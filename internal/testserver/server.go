// Package testserver runs real servers for tests, on free loopback ports.
package testserver

import (
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"
)

// A Server is a process that ends with its test.
type Server struct {
	Addr string

	tb   testing.TB
	argv []string
	cmd  *exec.Cmd
	done chan struct{}
}

// Installed reports whether program is on PATH.
func Installed(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}

// Redis starts program, which is redis-server or valkey-server, without persistence.
func Redis(tb testing.TB, program string, args ...string) *Server {
	return start(tb, func(port string) []string {
		return slices.Concat([]string{program, "--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", tb.TempDir()}, args)
	})
}

// Sentinel starts program as a sentinel with the given configuration.
func Sentinel(tb testing.TB, program, config string) *Server {
	path := filepath.Join(tb.TempDir(), "sentinel.conf")
	if err := os.WriteFile(path, []byte(config), 0o600); err != nil {
		tb.Fatal(err)
	}
	return start(tb, func(port string) []string {
		return []string{program, path, "--sentinel", "--port", port, "--bind", "127.0.0.1"}
	})
}

// Memcached starts memcached.
func Memcached(tb testing.TB, args ...string) *Server {
	return start(tb, func(port string) []string {
		// Memcached insists on -u when run as root, and ignores it otherwise.
		return append([]string{"memcached", "-p", port, "-l", "127.0.0.1", "-U", "0", "-u", "nobody"}, args...)
	})
}

// FreePort returns a loopback TCP port that nothing listens on, and reserves it until the test ends.
//
// The port is below those that systems hand out, so no connection takes it while its server is
// down. Holding the UDP port of the same number keeps other tests from it, in other processes too.
func FreePort(tb testing.TB) string {
	tb.Helper()
	for range 100 {
		port := strconv.Itoa(20_000 + rand.IntN(10_000))
		reservation, err := net.ListenPacket("udp", "127.0.0.1:"+port)
		if err != nil {
			continue
		}
		tb.Cleanup(func() { _ = reservation.Close() })
		if canListen(port) {
			return port
		}
	}
	tb.Fatal("found no free port")
	return ""
}

// forking keeps a server from starting while canListen has a socket. The new process would hold
// that open for a moment, and it would pass for the server whose port it is.
var forking sync.Mutex

func canListen(port string) bool {
	forking.Lock()
	defer forking.Unlock()
	l, err := net.Listen("tcp", "127.0.0.1:"+port)
	return err == nil && l.Close() == nil
}

func start(tb testing.TB, command func(port string) []string) *Server {
	tb.Helper()
	port := FreePort(tb)
	s := &Server{Addr: "127.0.0.1:" + port, tb: tb, argv: command(port)}
	if !Installed(s.argv[0]) {
		tb.Skipf("%s is not on PATH", s.argv[0])
	}
	tb.Cleanup(s.Kill)
	s.Start()
	return s
}

// Start runs the server again, empty and on the same port, after Kill.
func (s *Server) Start() {
	s.tb.Helper()
	cmd, done := exec.Command(s.argv[0], s.argv[1:]...), make(chan struct{})
	forking.Lock()
	err := cmd.Start()
	forking.Unlock()
	if err != nil {
		s.tb.Fatal(err)
	}
	s.cmd, s.done = cmd, done
	go func() {
		_ = cmd.Wait()
		close(done)
	}()
	Eventually(s.tb, s.argv[0]+" to listen", func() bool {
		conn, err := net.Dial("tcp", s.Addr)
		return err == nil && conn.Close() == nil
	})
}

// Kill ends the server without warning.
func (s *Server) Kill() {
	if s.cmd != nil {
		_ = s.cmd.Process.Kill()
		<-s.done
	}
}

// Pause stops the server, whose connections stay open, until Resume.
func (s *Server) Pause() { Freeze(s.tb, s.cmd.Process) }

// Resume undoes Pause.
func (s *Server) Resume() { Thaw(s.tb, s.cmd.Process) }

// Eventually polls until happened is true. Another process's time cannot be faked.
func Eventually(tb testing.TB, what string, happened func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(30 * time.Second); !happened(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting for %s", what)
		}
	}
}
