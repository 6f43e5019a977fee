// Quickstart is the README's first example.
package main

import (
	"context"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryquota/retryquota/retry"
)

func main() {
	try(1, time.Second)
	try(1000, time.Second)
	try(1000, time.Hour)
}

// try makes n calls at once to a dependency that is down for a while.
func try(n int, downFor time.Duration) {
	r := retry.NewStandard() // one for each dependency, shared by all its calls

	var requests, lost atomic.Int64
	start := time.Now()
	fetch := func(context.Context) error {
		requests.Add(1)
		if time.Since(start) < downFor {
			return io.ErrUnexpectedEOF // a connection that broke
		}
		return nil
	}

	var calls sync.WaitGroup
	for range n {
		calls.Go(func() {
			if err := retry.Run(context.Background(), r, fetch); err != nil {
				lost.Add(1)
			}
		})
	}
	calls.Wait()
	fmt.Printf("down for %v: lost %d of %d, with %d requests\n", downFor, lost.Load(), n, requests.Load())
}
