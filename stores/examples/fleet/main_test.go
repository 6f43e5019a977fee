package main

import (
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/retryquota/retryquota/internal/testserver"
)

const asProgram = "FLEET_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

func TestFleet(t *testing.T) {
	cmd := exec.Command(os.Args[0], "-redis", testserver.Redis(t, "redis-server").Addr, "-processes", "16")
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0") // or each process sleeps for 1 s at exit
	out, err := cmd.CombinedOutput()
	// 80 calls: three attempts each; 35 retries and a little trickle; the window's limit.
	if want := regexp.MustCompile(`process: +240 requests\n.*fleet: +11[5-8] requests\n.*hour: +60 requests\n$`); err != nil || !want.Match(out) {
		t.Errorf("%v:\n%s", err, out)
	}
}
