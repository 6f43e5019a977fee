//go:build unix

package postgres

import (
	"context"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/retryquota/retryquota/internal/testserver"
)

// A server is a PostgreSQL of one test's own, on a free loopback port.
type server struct {
	t              *testing.T
	bin, dir, port string
	account        *syscall.Credential // nil for the test's own
	cmd            *exec.Cmd           // nil while it is stopped
}

func newServer(t *testing.T) *server {
	installed, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(installed) == 0 {
		t.Skip("PostgreSQL is not in /usr/lib/postgresql: install Debian's package postgresql")
	}
	s := &server{t: t, bin: filepath.Dir(installed[len(installed)-1]), port: testserver.FreePort(t)}

	var err error
	s.dir, err = os.MkdirTemp("", "postgres") //nolint:usetesting // another user could not enter t.TempDir
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(s.dir)) })
	if os.Getuid() == 0 { // PostgreSQL refuses to run as root
		account, err := user.Lookup("postgres")
		check(t, err)
		uid, _ := strconv.Atoi(account.Uid)
		gid, _ := strconv.Atoi(account.Gid)
		s.account = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
		check(t, os.Chown(s.dir, uid, gid))
	}

	if out, err := s.command("initdb", "--username=test", "--auth=trust", "--no-sync", "--no-locale").CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v\n%s", err, out)
	}
	t.Cleanup(s.stop)
	s.start()
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *server) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.bin, program), append([]string{"-D", s.dir}, args...)...)
	cmd.Dir, cmd.SysProcAttr = s.dir, &syscall.SysProcAttr{Credential: s.account}
	return cmd
}

func (s *server) url() string {
	return "postgres://test@127.0.0.1:" + s.port + "/postgres?sslmode=disable"
}

// start returns once the server accepts queries.
func (s *server) start() {
	cmd := s.command("postgres", "-h", "127.0.0.1", "-p", s.port, "-k", "", "-c", "fsync=off", "-c", "deadlock_timeout=10ms")
	check(s.t, cmd.Start())
	s.cmd = cmd
	testserver.Eventually(s.t, "PostgreSQL to start", func() bool {
		conn, err := pgx.Connect(context.Background(), s.url())
		return err == nil && conn.Close(context.Background()) == nil
	})
}

// stop is PostgreSQL's fast shutdown, which ends every session with 57P01.
func (s *server) stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Signal(os.Interrupt)
		_ = s.cmd.Wait()
		s.cmd = nil
	}
}
