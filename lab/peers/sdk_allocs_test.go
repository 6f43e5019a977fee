//go:build !race

// The race detector empties the SDK's pools at random.

package peers

import "testing"

func TestDynamoDBAllocations(t *testing.T) {
	count := func(call op) float64 {
		return testing.AllocsPerRun(200, func() {
			if !call(0) {
				t.Fatal("the call failed")
			}
		})
	}
	if ours := count(listTables(attach)); ours > 286 {
		t.Errorf("a call with Attach allocates %v times, and the stock client's %v", ours, count(listTables()))
	}
}
