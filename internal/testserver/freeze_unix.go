//go:build unix

package testserver

import (
	"os"
	"syscall"
	"testing"
)

// Freeze stops p, a child of this process, and returns once it has stopped.
func Freeze(tb testing.TB, p *os.Process) {
	if err := p.Signal(syscall.SIGSTOP); err != nil {
		tb.Fatal(err)
	}
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(p.Pid, &status, syscall.WUNTRACED, nil); err != nil {
		tb.Fatal(err)
	}
}

// Thaw undoes Freeze.
func Thaw(tb testing.TB, p *os.Process) {
	if err := p.Signal(syscall.SIGCONT); err != nil {
		tb.Fatal(err)
	}
}
