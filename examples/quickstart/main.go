// Quickstart is the README's first example.
package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/retryquota/retryquota/retry"
)

func main() {
	r := retry.NewStandard() // one for each dependency, shared by all its calls
	attempts := 0
	answer, err := retry.Do(context.Background(), r, func(context.Context) (string, error) {
		attempts++
		if attempts < 3 {
			// Network faults, 503s and throttles are retried. An unknown error is not, unless marked.
			return "", retry.Mark(errors.New("not ready"), retry.Transient)
		}
		return "ok", nil
	})
	fmt.Println(answer, err, attempts) // ok <nil> 3
}
