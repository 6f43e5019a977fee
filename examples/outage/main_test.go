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
	if plainLost < 100 || ourLost > plainLost/4 {
		t.Errorf("retryquota saved too few calls in the restart:\n%s", &out)
	}
	if ourRequests > plainRequests/2 {
		t.Errorf("retryquota spared the server too little in the outage:\n%s", &out)
	}
	if !strings.Contains(out.String(), "retry quota exceeded") {
		t.Errorf("no refusal is shown:\n%s", &out)
	}
}
