package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/retryquota/retryquota/lab/storm"
	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// generalFlags apply to the standard scenarios too. The others describe the user's own.
var generalFlags = []string{"seeds", "plots", "maxhold", "tokens", "window", "maxwait"}

// maxDuration keeps sums of durations from overflowing.
const maxDuration = 24 * time.Hour

// parse reads the command line. For -h it writes to help, and returns flag.ErrHelp.
func parse(args []string, help io.Writer) (plan, error) {
	var (
		p       plan
		options optionFlags
		own     ownFlags
	)
	flags := flag.NewFlagSet("storm", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.IntVar(&p.seeds, "seeds", 5, "figures are means of this many runs")
	flags.StringVar(&p.folder, "plots", "", "a `folder` for SVG plots: one of each chosen scenario, or else the standard few")
	options.declare(flags)
	own.declare(flags)

	// Flags may follow names, although package flag stops at the first name.
	var names []string
	for {
		err := flags.Parse(args)
		if errors.Is(err, flag.ErrHelp) {
			printUsage(help, flags)
		}
		if err != nil {
			return p, err
		}
		if flags.NArg() == 0 {
			break
		}
		names, args = append(names, flags.Arg(0)), flags.Args()[1:]
	}

	var problems complaints
	problems.need(p.seeds >= 1 && p.seeds <= 100, "-seeds must be from 1 to 100")
	flags.Visit(func(f *flag.Flag) {
		if d, ok := f.Value.(flag.Getter).Get().(time.Duration); ok {
			problems.need(d >= 0 && d <= maxDuration, "-%s must be from 0 to 24h", f.Name)
		}
		if !slices.Contains(generalFlags, f.Name) {
			problems.need(own.fault != "", "-%s needs -fault", f.Name)
			own.given = append(own.given, f.Name)
		}
	})
	problems.need(own.fault == "" || len(names) == 0, "-fault runs your own scenario, so it cannot go with %q", strings.Join(names, " "))
	if len(problems) > 0 {
		return p, errors.Join(problems...)
	}

	var err error
	if own.fault == "" {
		p.tables, err = choose(standardTables(), names)
	} else {
		p.tables = make([]table, 1)
		p.tables[0], err = own.table(options.quota.Window)
	}
	if err != nil {
		return p, err
	}
	for _, t := range p.tables {
		for i := range t.scenarios {
			options.apply(&t.scenarios[i])
		}
	}
	switch {
	case p.folder == "":
	case own.fault == "" && len(names) == 0:
		p.charts = standardCharts(p.tables)
	default:
		p.charts = chartOfEach(p.tables)
	}
	return p, nil
}

func printUsage(w io.Writer, flags *flag.FlagSet) {
	fmt.Fprintf(w, "usage: storm [flags] [table or scenario ...]\n       storm -fault kind [flags]\n\n")
	fmt.Fprintf(w, "Only -%s go without -fault.\n\n", strings.Join(generalFlags, ", -"))
	flags.SetOutput(w)
	flags.PrintDefaults()
	for _, t := range standardTables() {
		fmt.Fprintf(w, "\nThe table %q:\n", t.name)
		for _, s := range t.scenarios {
			fmt.Fprintf(w, "  %-18s %s\n", s.Name, s.Description)
		}
	}
}

// complaints collects all that is wrong with a command line.
type complaints []error

func (c *complaints) need(ok bool, format string, args ...any) {
	if !ok {
		*c = append(*c, fmt.Errorf(format, args...))
	}
}

// optionFlags are the options of retryquota.
type optionFlags struct {
	maxHold time.Duration
	quota   ratelimit.ElasticOptions
}

func (o *optionFlags) declare(flags *flag.FlagSet) {
	// The constructors show their defaults to an option func.
	retry.NewStandard(func(defaults *retry.StandardOptions) { o.maxHold = defaults.MaxHold })
	ratelimit.NewElastic(func(defaults *ratelimit.ElasticOptions) { o.quota = *defaults })

	flags.DurationVar(&o.maxHold, "maxhold", o.maxHold, "the retryer's MaxHold")
	flags.UintVar(&o.quota.Tokens, "tokens", o.quota.Tokens, "the quota's Tokens")
	flags.DurationVar(&o.quota.Window, "window", o.quota.Window, "the quota's Window")
	flags.DurationVar(&o.quota.MaxWait, "maxwait", o.quota.MaxWait, "the quota's MaxWait")
}

func (o *optionFlags) apply(s *storm.Scenario) {
	s.Retry = append(s.Retry, func(r *retry.StandardOptions) { r.MaxHold = o.maxHold })
	s.Quota = append(s.Quota, func(q *ratelimit.ElasticOptions) { *q = o.quota })
}
