package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOwnScenario(t *testing.T) {
	folder := t.TempDir()
	o, err := parse([]string{"-fault", "errors", "-rate", "50", "-for", "1h", "-duration", "10s", "-tokens", "0", "-window", "0", "-plots", folder})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := run(t, &out, o); err != nil {
		t.Fatal(err)
	}
	svg, err := os.ReadFile(filepath.Join(folder, "errors.svg"))
	if !strings.Contains(out.String(), "| load | 3.000 |") || !strings.Contains(out.String(), "| 1.000 |\n") || !strings.Contains(string(svg), "retryquota") {
		t.Errorf("%v, with the table\n%s", err, &out)
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"-rate 5": "-fault", "-fault fire": "-fault", "-fault limit": "-limit", "-fault errors -rate NaN": "-rate",
		"-fault errors -rate 1e9": "5 million", "-fault errors -every 0": "-every", "-fault errors -share 30": "-share", "blip": "blip",
	} {
		if _, err := parse(strings.Fields(args)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", args, err)
		}
	}
}
