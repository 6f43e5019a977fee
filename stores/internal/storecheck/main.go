package storecheck

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"testing"
	"time"
)

// Main is a store's TestMain. It fails the run if a goroutine is still in a store after
// all tests have cleaned up.
func Main(m *testing.M) {
	// The tests mostly wait for servers, so more can run at once than there are processors.
	// A -parallel on the command line is read later, and wins.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	code := m.Run()
	if stacks := leaked(); stacks != "" {
		fmt.Printf("FAIL: goroutines are left in a store:\n%s\n", stacks)
		code = 1
	}
	os.Exit(code)
}

var inStore = regexp.MustCompile(`/(storeguard|internal/batch|redisstore|memcachestore)\.`)

// leaked waits for the stores' goroutines to end. If some do not, it returns all stacks.
func leaked() string {
	buf := make([]byte, 1<<22)
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		stacks := string(buf[:runtime.Stack(buf, true)])
		if !inStore.MatchString(stacks) {
			return ""
		}
		if time.Since(start) > 20*time.Second {
			return stacks
		}
	}
}
