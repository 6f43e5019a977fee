package storeguard_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/retryquota/retryquota/storeguard"
)

func ExampleDo() {
	guard := storeguard.New(250*time.Millisecond, slog.New(slog.DiscardHandler))
	for range 4 {
		_, err := storeguard.Do(context.Background(), guard, storeguard.Options{}, func(context.Context) (int, error) {
			return 0, errors.New("connection refused")
		})
		fmt.Println(err)
	}
	// Output:
	// connection refused
	// connection refused
	// connection refused
	// the store is down
}
