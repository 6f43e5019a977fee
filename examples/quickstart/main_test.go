package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
)

// The README says that none is lost in the restart, and that the outage sees few retries.
func TestOutput(t *testing.T) {
	out, err := os.Create(filepath.Join(t.TempDir(), "stdout"))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = out.Close() }()
	stdout := os.Stdout
	os.Stdout = out
	synctest.Test(t, func(*testing.T) { main() })
	os.Stdout = stdout

	printed, _ := os.ReadFile(out.Name())
	var restart, outage int
	_, err = fmt.Sscanf(string(printed), `down for 1s: lost 0 of 1, with 3 requests
down for 1s: lost 0 of 1000, with %d requests
down for 1h0m0s: lost 1000 of 1000, with %d requests`, &restart, &outage)
	if err != nil {
		t.Fatalf("%v in:\n%s", err, printed)
	}
	if restart > 2020 || outage > 1060 {
		t.Errorf("too many requests in:\n%s", printed)
	}
}
