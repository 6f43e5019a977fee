//go:build !unix

package testserver

import (
	"os"
	"testing"
)

// Freeze skips the test.
func Freeze(tb testing.TB, _ *os.Process) { tb.Skip("this system cannot stop a process") }

// Thaw does nothing.
func Thaw(testing.TB, *os.Process) {}
