package peers

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
)

// ctx is a variable so that no call on it is resolved at compile time.
var ctx = context.Background()

// An op is one unit of work. i counts up, from a random start in each goroutine. It
// returns false if the work did not go as the benchmark claims.
type op = func(i int) bool

// A loop does n units of work, and returns false as an op does.
type loop = func(n int) bool

func repeat(do op) loop {
	return func(n int) bool {
		start := rand.IntN(1 << 29)
		for i := range n {
			if !do(start + i) {
				return false
			}
		}
		return true
	}
}

// measure times an op, alone and from 64 goroutines on one instance.
func measure(b *testing.B, library string, setUp func(*testing.B) op) {
	measureLoop(b, library, func(b *testing.B) loop { return repeat(setUp(b)) })
}

// measureLoop is measure for work so small that calling an op would outweigh it.
func measureLoop(b *testing.B, library string, setUp func(*testing.B) loop) {
	b.Run("serial/"+library, func(b *testing.B) { run(b, 1, setUp(b)) })
	b.Run("contended/"+library, func(b *testing.B) { run(b, 64, setUp(b)) })
}

func run(b *testing.B, goroutines int, do loop) {
	b.ReportAllocs()
	b.ResetTimer()
	var wg sync.WaitGroup
	for i := range goroutines {
		wg.Go(func() {
			if !do((b.N + i) / goroutines) {
				b.Error("the work went wrong")
			}
		})
	}
	wg.Wait()
}

// keyring returns n keys, in no particular order.
func keyring(n int) []string {
	keys := make([]string, n)
	for i, id := range rand.Perm(n) {
		keys[i] = "customer-" + strconv.Itoa(id)
	}
	return keys
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
