package retry_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/retryquota/retryquota/retry"
)

// A batch job slows down to the server's limit, and loses nothing.
func ExampleStandardOptions_adaptive() {
	// The server takes 10 uploads at a time, and throttles the rest.
	slots := make(chan struct{}, 10)
	upload := func(context.Context) (string, error) {
		select {
		case slots <- struct{}{}:
			time.Sleep(20 * time.Millisecond)
			<-slots
			return "stored", nil
		default:
			return "", retry.Mark(errors.New("slow down"), retry.Throttle)
		}
	}

	r := retry.NewStandard(func(o *retry.StandardOptions) { o.Adaptive = true })

	errs := make([]error, 200)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { _, errs[i] = retry.Do(context.Background(), r, upload) })
	}
	wg.Wait()
	fmt.Println("errors:", errors.Join(errs...))
	// Output: errors: <nil>
}
