package main

import (
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"gonum.org/v1/plot/plotter"

	"github.com/retryquota/retryquota/lab/storm"
)

func output(t *testing.T, args ...string) string {
	t.Helper()
	p, err := parse(args, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := p.run(t, &out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestTables(t *testing.T) {
	for _, tt := range []struct{ args, want string }{
		{"-fault errors -rate 20 -for 1h -duration 5s -tokens 0 -window 0", "| requests for each call | 3.000 | 1."},
		{"-fault errors -workers 10 -calls 10 -tokens 0 -maxhold 0", "| lost with attempts left | 0 | 0 | 10 | 10 |"},
		{"-fault errors -workers 1 -duration 1s -every 500ms -for 100ms -attempts 1", "| calls lost | 20 | 20 | 20 | 20 |"},
		{"-fault throttles -workers 2 -cold -duration 1s -share 0", "| p99 of failures, ms | none | none | none | none |"},
		{"-fault restart -rate 10 -duration 2s -latency 1s -deadline 300ms", "| p50 of failures, ms | 300 | 300 | 300 | 300 |"},
		{"-fault restart -workers 10 -calls 10 -for 0 -limit 40 -attempts 1", "| calls lost | 6 | 6 | 6 | 6 |"},
		{"-fault limit -limit 100 -workers 1 -calls 10 -adaptive", "| AWS adaptive mode |"},
		{"-fault stall -limit 100 -workers 5 -calls 5 -timeout 90ms -attempts 1", "| p50 of failures, ms | 100 | 100 | 100 | 100 |"},
		{"slow-successes -seeds 2", "| Scenario | Figure | No quota | MaxHold 0 | retryquota |"},
		{"-seeds 1 batch-5-queue batch-5-thrashing", "| a batch with 5 times too many workers | calls lost, % | 98 to 100 | "},
		{"-seeds 1 low-limit", "| low-limit: 5/s, bursts of 5; 100 ms | 10; 500 | 99 | "},
	} {
		if got := output(t, strings.Fields(tt.args)...); !strings.Contains(got, tt.want) {
			t.Errorf("%s: want %q in\n%s", tt.args, tt.want, got)
		}
	}
}

func TestPlotOfAChosenScenario(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "new")
	output(t, "-seeds", "1", "-plots", folder, "quiet-restarts")
	svg, err := os.ReadFile(filepath.Join(folder, "quiet-restarts.svg"))
	if err != nil || !strings.Contains(string(svg), "retryquota: ") {
		t.Errorf("the plot lacks its legend: %v", err)
	}
}

func TestStandardChartsFindTheirScenarios(t *testing.T) {
	p, err := parse([]string{"-plots", "folder"}, io.Discard)
	if err != nil || len(p.charts) == 0 {
		t.Fatalf("%d charts, %v", len(p.charts), err)
	}
	for _, c := range p.charts {
		for _, col := range c.columns {
			if col.scenario.Fault == nil {
				t.Errorf("%s has no scenario for %q", c.name, col.title)
			}
		}
	}
}

func TestPointsAreMeansOfRuns(t *testing.T) {
	run := func(requests ...int) storm.Result {
		var r storm.Result
		for i, n := range requests {
			r.Samples = append(r.Samples, storm.Sample{At: time.Duration(i-3) * storm.Step, Requests: n})
		}
		return r
	}
	axis := timeAxis{from: -200 * time.Millisecond, until: 200 * time.Millisecond, bin: 200 * time.Millisecond}
	runs := storm.Results{run(99, 1, 1, 4, 4, 99), run(99, 3, 3)}
	if diff := cmp.Diff(plotter.XYs{{X: -0.1, Y: 20}, {X: 0.1, Y: 20}}, axis.points(requestRate, runs)); diff != "" {
		t.Error("rates:", diff)
	}
	soFar := requestRate
	soFar.cumulative = true
	if diff := cmp.Diff(plotter.XYs{{X: -0.2}, {X: 0, Y: 4}, {X: 0.2, Y: 8}}, axis.points(soFar, runs)); diff != "" {
		t.Error("totals:", diff)
	}
}

func TestHelpListsScenarios(t *testing.T) {
	var help strings.Builder
	if _, err := parse([]string{"-h"}, &help); !errors.Is(err, flag.ErrHelp) || !strings.Contains(help.String(), "tight-restart") {
		t.Errorf("%v, with the help\n%s", err, &help)
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"restart blop":                      `"blop"`,
		"-speed 5":                          "-speed",
		"-maxhold 5":                        "-maxhold",
		"-maxhold -1s":                      "-maxhold must be from 0",
		"-seeds 0":                          "-seeds",
		"-rate 5":                           "-rate needs -fault",
		"-fault fire":                       "errors, limit, restart",
		"-fault errors outage":              `"outage"`,
		"-fault limit":                      "-limit must",
		"-fault restart -limit 0":           "-limit must",
		"-fault errors -limit 5":            "-limit does not apply",
		"-fault errors -rate NaN":           "-rate",
		"-fault errors -rate 1e9":           "5 million",
		"-fault errors -workers 9000":       "5 million",
		"-fault errors -workers 0":          "-workers must",
		"-fault errors -workers 2 -rate 5":  "-rate and -workers",
		"-fault errors -calls 5":            "-calls needs -workers",
		"-fault errors -workers 2 -calls 0": "-calls must",
		"-fault errors -adaptive":           "-adaptive needs",
		"-fault errors -workers 1 -calls 9000 -latency 24h": "a year",
		"-fault errors -every 1s":                           "-every",
		"-fault errors -share 30":                           "-share",
		"-fault errors -latency 0":                          "-latency",
		"-fault errors -attempts 0":                         "-attempts",
	} {
		if _, err := parse(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
