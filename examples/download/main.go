// Download fetches a file from a server on loopback that breaks off, stalls, and then has a new
// version. The code to copy is in download.go.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net/http/httptest"
	"os"
	"time"

	"github.com/retryquota/retryquota/retry"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	first, second := newVersion(`"v1"`, 100_000), newVersion(`"v2"`, 80_000)
	server := httptest.NewServer(inTurn(
		cutAfter(30_000, first),
		stallAfter(30_000, first),
		cutAfter(50_000, second),
		second,
	))
	defer server.Close()

	file, err := os.CreateTemp("", "download")
	if err != nil {
		return err
	}
	defer func() {
		_ = file.Close()
		_ = os.Remove(file.Name())
	}()

	d := &download{client: server.Client(), url: server.URL, file: file, stall: time.Second}
	r := retry.NewStandard(patient, func(o *retry.StandardOptions) {
		o.Observe = func(_ context.Context, e retry.Event) {
			if e.Outcome == retry.Retrying {
				fmt.Printf("%d bytes of %s: %v\n", d.size, d.etag, e.Err)
			}
		}
	})
	if err := d.run(context.Background(), r); err != nil {
		return err
	}

	got, err := os.ReadFile(file.Name())
	fmt.Printf("%d bytes of %s, all correct: %v\n", len(got), d.etag, bytes.Equal(got, second.content))
	return err
}
