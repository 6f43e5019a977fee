//go:build unix

package testserver

import (
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
)

// A Postgres is a PostgreSQL server of one test's own, on a free loopback port.
type Postgres struct {
	Addr string

	t              *testing.T
	bin, dir, port string
	account        *syscall.Credential // nil for the test's own
	cmd            *exec.Cmd           // nil while it is stopped
}

// NewPostgres starts a server that ends with the test.
func NewPostgres(t *testing.T) *Postgres {
	installed, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(installed) == 0 {
		t.Skip("PostgreSQL is not in /usr/lib/postgresql: install Debian's package postgresql")
	}
	s := &Postgres{t: t, bin: filepath.Dir(installed[len(installed)-1]), port: FreePort(t)}
	s.Addr = "127.0.0.1:" + s.port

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
	t.Cleanup(s.Stop)
	s.Start()
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *Postgres) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.bin, program), append([]string{"-D", s.dir}, args...)...)
	cmd.Dir, cmd.SysProcAttr = s.dir, &syscall.SysProcAttr{Credential: s.account}
	return cmd
}

// PostgresURL returns the URL of a Postgres that is reached at addr.
func PostgresURL(addr string) string { return "postgres://test@" + addr + "/postgres?sslmode=disable" }

// Start returns once the server accepts queries.
func (s *Postgres) Start() {
	cmd := s.command("postgres", "-h", "127.0.0.1", "-p", s.port, "-k", "", "-c", "fsync=off", "-c", "deadlock_timeout=10ms")
	check(s.t, cmd.Start())
	s.cmd = cmd
	Eventually(s.t, "PostgreSQL to start", func() bool {
		return exec.Command(filepath.Join(s.bin, "pg_isready"), "-h", "127.0.0.1", "-p", s.port, "-U", "test", "-d", "postgres").Run() == nil
	})
}

// Stop is PostgreSQL's fast shutdown, which ends every session with 57P01.
func (s *Postgres) Stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Signal(os.Interrupt)
		_ = s.cmd.Wait()
		s.cmd = nil
	}
}
