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
		if attempts++; attempts < 3 {
			return "", errors.New("connection reset by peer")
		}
		return "ok", nil
	})
	fmt.Println(answer, err, attempts) // ok <nil> 3
}
