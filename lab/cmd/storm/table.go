package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/retryquota/retryquota/lab/storm"
)

// A table has a column for each contender.
type table struct {
	name       string
	scenarios  []storm.Scenario
	contenders []storm.Contender
	layout     layout
}

// A layout says what a table has a row for.
type layout int

const (
	eachFigure layout = iota
	eachJob           // with all its figures in one cell
	eachWorld         // the scenarios with one description, as the range of their first figure
)

func standardTables() []table {
	// Steady traffic piles up in the SDK's adaptive mode, which is then too slow to simulate.
	withoutSDK := slices.DeleteFunc(storm.AdaptiveContenders(), func(c storm.Contender) bool { return c.Name == storm.AWSAdaptive().Name })
	return []table{
		{name: "holding", scenarios: storm.Scenarios(), contenders: storm.Contenders()},
		{name: "costs", scenarios: storm.Costs(), contenders: []storm.Contender{storm.NoQuota(), storm.NoHolding(), storm.Ours()}},
		{name: "adaptive", scenarios: storm.Limits(), contenders: storm.AdaptiveContenders(), layout: eachJob},
		{name: "false-limits", scenarios: storm.FalseLimits(), contenders: withoutSDK},
		{name: "slow-servers", scenarios: storm.Overloads(), contenders: storm.OverloadContenders(), layout: eachWorld},
		{name: "false-overloads", scenarios: storm.FalseOverloads(), contenders: storm.OverloadContenders()},
	}
}

// choose keeps the scenarios that are named, or whose table is. No names choose them all.
func choose(tables []table, names []string) (chosen []table, err error) {
	if len(names) == 0 {
		return tables, nil
	}
	var known []string
	for _, t := range tables {
		known = append(known, t.name)
		all := t.scenarios
		t.scenarios = nil
		for _, s := range all {
			known = append(known, s.Name)
			if slices.Contains(names, t.name) || slices.Contains(names, s.Name) {
				t.scenarios = append(t.scenarios, s)
			}
		}
		if len(t.scenarios) > 0 {
			chosen = append(chosen, t)
		}
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("no scenario or table is named %q; -h lists them", name)
		}
	}
	return chosen, nil
}

// compete returns the results of each contender.
func compete(t *testing.T, s storm.Scenario, contenders []storm.Contender, seeds int) []storm.Results {
	results := make([]storm.Results, len(contenders))
	var wg sync.WaitGroup
	for i, c := range contenders {
		wg.Go(func() { results[i] = storm.Repeat(t, s, c, seeds) })
	}
	wg.Wait()
	return results
}

func (tb table) print(t *testing.T, w io.Writer, seeds int) {
	printRow := func(cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }
	fmt.Fprintf(w, "### %s\n\n", tb.name)
	header := []string{"Scenario", "Figure"}
	if tb.layout == eachJob {
		header = []string{"Server", "Workers; calls", "Ideal, s"}
		fmt.Fprintf(w, "Cells are %s.\n\n", joinFigures(tb.scenarios[0].Figures, func(f storm.Figure) string { return f.Name }))
	}
	rule := strings.Repeat("|---", len(header)) + strings.Repeat("|--:", len(tb.contenders)) + "|"
	for _, c := range tb.contenders {
		header = append(header, c.Name)
	}
	printRow(header...)
	fmt.Fprintln(w, rule)

	means := make([][]float64, len(tb.contenders)) // of the world so far
	for i, s := range tb.scenarios {
		results := compete(t, s, tb.contenders, seeds)
		printMeans := func(figures []storm.Figure, cells ...string) {
			for _, r := range results {
				cells = append(cells, joinFigures(figures, func(f storm.Figure) string { return f.Format(r.Mean(f)) }))
			}
			printRow(cells...)
		}
		switch tb.layout {
		case eachFigure:
			label := title(s)
			for _, f := range s.Figures {
				printMeans([]storm.Figure{f}, label, f.Name)
				label = ""
			}
		case eachJob:
			printMeans(s.Figures, title(s), fmt.Sprintf("%d; %s", s.Workers, storm.Calls.Format(float64(s.Calls))), fmt.Sprint(s.Ideal.Seconds()))
		case eachWorld:
			f := s.Figures[0]
			cells := []string{s.Description, f.Name}
			for c, r := range results {
				means[c] = append(means[c], r.Mean(f))
				cells = append(cells, formatRange(f, means[c]))
			}
			if i+1 == len(tb.scenarios) || tb.scenarios[i+1].Description != s.Description {
				printRow(cells...)
				clear(means)
			}
		}
	}
	fmt.Fprintln(w)
}

func formatRange(f storm.Figure, values []float64) string {
	return strings.Join(slices.Compact([]string{f.Format(slices.Min(values)), f.Format(slices.Max(values))}), " to ")
}

func title(s storm.Scenario) string { return s.Name + ": " + s.Description }

func joinFigures(figures []storm.Figure, text func(storm.Figure) string) string {
	texts := make([]string, len(figures))
	for i, f := range figures {
		texts[i] = text(f)
	}
	return strings.Join(texts, " / ")
}
