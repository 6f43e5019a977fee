package main

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestShow(t *testing.T) {
	var out strings.Builder
	show(&out, 150*time.Millisecond)

	_, totals, _ := strings.Cut(out.String(), "\ncalls")
	var calls, without, with int
	if _, err := fmt.Sscanf(strings.Join(strings.Fields(totals), " "), "%d %d requests %d %d", &calls, &calls, &without, &with); err != nil {
		t.Fatal(err)
	}
	if calls != rows*callsPerRow || with <= calls || with >= without || !strings.Contains(totals, "retry quota exceeded") {
		t.Errorf("the quota made no difference:\n%s", &out)
	}
}
