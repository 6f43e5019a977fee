package main

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestShow(t *testing.T) {
	var out strings.Builder
	if err := show(&out, 250*time.Millisecond); err != nil {
		t.Fatal(err)
	}
	figure := func(name string) (plain, ours int) {
		_, rest, _ := strings.Cut(out.String(), name+"  ")
		if _, err := fmt.Sscan(rest, &plain, &ours); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		return plain, ours
	}
	plainLost, ourLost := figure("restart: calls lost")
	plainRequests, ourRequests := figure("outage: requests")
	if plainLost < 100 || ourLost > plainLost/4 || ourRequests > plainRequests/2 || !strings.Contains(out.String(), "retry quota exceeded") {
		t.Errorf("retryquota made too little difference:\n%s", &out)
	}
}
