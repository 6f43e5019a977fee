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
	r := retry.NewStandard() // one for each dependency, shared by all its calls
	for _, downFor := range []time.Duration{time.Second, time.Hour} {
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
		for range 1000 {
			calls.Go(func() {
				if err := retry.Run(context.Background(), r, fetch); err != nil {
					lost.Add(1)
				}
			})
		}
		calls.Wait()
		fmt.Printf("down for %v: %d calls lost, %d requests\n", downFor, lost.Load(), requests.Load())
	}
}
