// Package token has the parts that every quota's GetToken is made of.
package token

import (
	"sync/atomic"

	"github.com/retryquota/retryquota/internal/contend"
)

// Flags hands out the flags by which release funcs know that they have been called.
// They come in blocks, since a variable for each func would double its allocations.
// None is used twice: a func may be called again at any time.
//
// The zero value is ready, and is safe for concurrent use.
type Flags struct{ block atomic.Pointer[block] }

type block struct {
	used  atomic.Uint32
	flags [127]atomic.Bool
}

// New returns a false flag that nobody else has.
func (f *Flags) New() *atomic.Bool {
	for b := f.block.Load(); b != nil; b = f.block.Load() {
		used := b.used.Load()
		if used == uint32(len(b.flags)) {
			break
		}
		if b.used.CompareAndSwap(used, used+1) {
			return &b.flags[used]
		}
		contend.Pause()
	}
	b := new(block)
	b.used.Store(1)
	f.block.Store(b)
	return &b.flags[0]
}

// Free is the release func of a token that cost nothing.
func Free() error { return nil }

// Canceled wraps the error of a context that ended before tokens were taken.
func Canceled(err error) error { return canceledError{err} }

type canceledError struct{ err error }

func (e canceledError) Error() string { return "no retry token taken: " + e.err.Error() }
func (e canceledError) Unwrap() error { return e.err }

// CanceledError tells the AWS SDK's retryer, and ours, not to retry.
func (canceledError) CanceledError() bool { return true }
