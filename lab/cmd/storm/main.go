// Storm runs the storm simulator, prints a Markdown table, and can draw plots.
//
//	go run ./lab/cmd/storm -plots docs/storms               # the standard scenarios
//	go run ./lab/cmd/storm -fault errors -rate 80 -for 2s   # your own, to size a quota
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"testing"
	"time"

	"github.com/retryquota/retryquota/lab/storm"
)

// maxCalls keeps a run within minutes and a few gigabytes.
const maxCalls = 5e6

type options struct {
	scenarios []storm.Scenario
	seed      uint64
	plots     string
}

func main() {
	log.SetFlags(0)
	o, err := parse(os.Args[1:])
	if err != nil {
		log.Fatal("storm: ", err)
	}
	// synctest needs a *testing.T, and this is the way for a program to get one.
	os.Args = os.Args[:1]
	testing.Main(func(string, string) (bool, error) { return true, nil }, []testing.InternalTest{{Name: "storm", F: func(t *testing.T) {
		if err := run(t, os.Stdout, o); err != nil {
			log.Fatal("storm: ", err)
		}
		os.Exit(0)
	}}}, nil, nil)
}

func parse(args []string) (o options, err error) {
	s, flags := storm.Base(), flag.NewFlagSet("storm", flag.ExitOnError)
	flags.Uint64Var(&o.seed, "seed", 1, "the seed of all chance")
	flags.StringVar(&o.plots, "plots", "", "a `folder` for one SVG plot of each scenario")
	fault := flags.String("fault", "", "run one scenario of your own: errors (503s), throttles, limit or stall")
	flags.Float64Var(&s.Rate, "rate", 500, "calls a second")
	flags.DurationVar(&s.Latency, "latency", s.Latency, "the time of a request")
	flags.DurationVar(&s.Duration, "duration", time.Minute, "how long calls go on after the fault begins")
	flags.IntVar(&s.Attempts, "attempts", s.Attempts, "the most attempts for a call")
	length := flags.Duration("for", 5*time.Second, "how long errors, throttles or a stall last")
	period := flags.Duration("every", time.Hour, "how often errors or throttles come")
	share := flags.Float64("share", 1, "the share of requests that errors or throttles hit")
	limit := flags.Float64("limit", 0, "the requests a second that a server with a limit or a stall can serve")
	timeout := flags.Duration("timeout", time.Second, "when a client gives up on a stalled request")
	flags.UintVar(&s.Tokens, "tokens", s.Tokens, "the quota's Tokens")
	flags.DurationVar(&s.Window, "window", s.Window, "the quota's Window")
	flags.DurationVar(&s.MaxWait, "maxwait", s.MaxWait, "the quota's MaxWait")
	_ = flags.Parse(args) // exits on an error
	if flags.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}

	s.Name, s.Healthy = *fault, max(s.Healthy, s.Window+1500*time.Millisecond)
	switch *fault {
	case "":
		flags.Visit(func(f *flag.Flag) {
			if f.Name != "seed" && f.Name != "plots" {
				err = fmt.Errorf("-%s needs -fault", f.Name)
			}
		})
		o.scenarios = storm.Scenarios()
		return o, err
	case "errors":
		s.Fault = storm.Errors(*share, *length, *period)
	case "throttles":
		s.Fault = storm.Throttles(*share, *length, *period)
	case "limit":
		s.Fault = storm.Limit(*limit)
	case "stall":
		s.Fault = storm.Stall(*limit, *length, *timeout)
	default:
		return o, fmt.Errorf("-fault is %q, and must be errors, throttles, limit or stall", *fault)
	}
	need := func(ok bool, complaint string) {
		if !ok {
			err = errors.Join(err, errors.New(complaint))
		}
	}
	need(s.Rate*s.Duration.Seconds() >= 10 && s.Rate > 0, "-rate and -duration must give at least 10 calls")
	need(s.Rate*(s.Healthy+s.Duration).Seconds() <= maxCalls, "-rate, -window and -duration must give at most 5 million calls")
	need(s.Attempts >= 1, "-attempts must be at least 1")
	need(*period > 0, "-every must be above 0")
	need(*share >= 0 && *share <= 1, "-share must be from 0 to 1")
	need(*limit > 0 || *fault == "errors" || *fault == "throttles", "-limit must be above 0 for this fault")
	s.Description = fmt.Sprintf("%v calls/s for %v", s.Rate, s.Duration)
	o.scenarios = []storm.Scenario{s}
	return o, err
}

var figures = []struct {
	name string
	of   func(storm.Result) string
}{
	{"failed calls", func(r storm.Result) string { return fmt.Sprint(r.Failed) }},
	{"refused a retry", func(r storm.Result) string { return fmt.Sprint(r.Refused) }},
	{"load", func(r storm.Result) string { return fmt.Sprintf("%.3f", r.Load()) }},
	{"busiest second", func(r storm.Result) string { return fmt.Sprint(r.Peak()) }},
	{"last failure, s", func(r storm.Result) string { return fmt.Sprintf("%.1f", r.LastFailure.Seconds()) }},
	{"all done, s", func(r storm.Result) string { return fmt.Sprintf("%.1f", r.End.Seconds()) }},
}

// shown picks the figures that matter in a standard scenario. The user's own gets them all.
var shown = map[string][]int{"blip": {0, 1}, "brownout": {0, 1}, "outage": {2, 3}, "overload": {0, 2}, "batch": {0, 2, 5}, "stall": {0, 4}}

func run(t *testing.T, w io.Writer, o options) error {
	contenders := storm.Contenders()
	header, rule := "| Scenario | Figure |", "|---|---|"
	for _, c := range contenders {
		header, rule = header+" "+c.Name+" |", rule+"--:|"
	}
	fmt.Fprintf(w, "%s\n%s\n", header, rule)
	for _, s := range o.scenarios {
		results := make([]storm.Result, len(contenders))
		for i, c := range contenders {
			results[i] = storm.Run(t, s, c, o.seed)
		}
		rows, title := shown[s.Name], s.Name+": "+s.Description
		if len(o.scenarios) == 1 {
			rows = []int{0, 1, 2, 3, 4, 5}
		}
		for _, row := range rows {
			line := "| " + title + " | " + figures[row].name + " |"
			for _, r := range results {
				line += " " + figures[row].of(r) + " |"
			}
			fmt.Fprintln(w, line)
			title = ""
		}
		if o.plots != "" {
			if err := draw(o.plots, s, contenders, results); err != nil {
				return err
			}
		}
	}
	return nil
}
