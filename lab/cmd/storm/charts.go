package main

import (
	"time"

	"gonum.org/v1/plot/plotter"

	"github.com/retryquota/retryquota/lab/storm"
)

// A chart is one SVG file, with its columns side by side. Its last contender is retryquota.
type chart struct {
	name       string
	contenders []storm.Contender
	columns    []column
}

// A column shows a scenario's requests above what became of its calls.
type column struct {
	title    string
	scenario storm.Scenario
	outcome  series
	until    time.Duration // where the time axis ends, or 0 to show the whole scenario
	shaded   time.Duration // how long the fault lasts, if it is to be marked
}

// A series is what one panel shows.
type series struct {
	label      string
	count      func(storm.Sample) int
	cumulative bool // rather than a rate

	// The legend gives a figure of the whole run, in this format.
	figure storm.Figure
	format string
}

var (
	requestRate = series{
		label: "requests a second", count: func(s storm.Sample) int { return s.Requests },
		figure: storm.Requests, format: "%s requests in all",
	}
	lostSoFar = series{
		label: "calls lost so far", count: func(s storm.Sample) int { return s.Lost }, cumulative: true,
		figure: storm.Lost, format: "%s lost in all",
	}
	successRate = series{
		label: "successes a second", count: func(s storm.Sample) int { return s.Successes },
		figure: storm.LostShare, format: "%s%% of calls lost",
	}
	successesSoFar = series{
		label: "successes so far", count: func(s storm.Sample) int { return s.Successes }, cumulative: true,
		figure: storm.AllDone, format: "done in %s s",
	}
)

// standardCharts returns the few charts of the docs. It needs all the standard tables.
func standardCharts(tables []table) []chart {
	const second = time.Second
	scenarios := map[string]storm.Scenario{}
	for _, t := range tables {
		for _, s := range t.scenarios {
			scenarios[s.Name] = s
		}
	}
	usual := []storm.Contender{storm.NoQuota(), storm.AWS(), storm.Ours()}
	adaptive := storm.AdaptiveContenders()
	return []chart{
		{"restart-and-outage", usual, []column{
			{"A restart: 503s for 1.5 s, at 500 calls a second", scenarios["restart"], lostSoFar, 5 * second, 3 * second / 2},
			{"An outage: the first 15 s of a minute of 503s", scenarios["outage"], lostSoFar, 15 * second, 15 * second},
		}},
		{"overload-and-stall", usual, []column{
			{"Overload: 600 calls a second against a limit of 400", scenarios["overload"], lostSoFar, 20 * second, 20 * second},
			{"A queue stalls for 3 s, and requests time out", scenarios["stall"], lostSoFar, 20 * second, 3 * second},
		}},
		{"changing-limits", []storm.Contender{storm.AWSAdaptive(), adaptive[len(adaptive)-1]}, []column{
			{"A batch job; at 20 s the limit rises from 50/s to 500/s", scenarios["rising-limit"], successesSoFar, 0, 0},
			{"A batch job; at 20 s the limit falls from 500/s to 50/s", scenarios["falling-limit"], successesSoFar, 0, 0},
		}},
		{"collapse", []storm.Contender{storm.AWS(), storm.FailsafeLimiter(), storm.Adaptive()}, []column{
			{"120 calls a second into a queue that is served at 100", scenarios["load-120-queue"], successRate, 40 * second, 40 * second},
			{"A false alarm: 60% of calls hang, on a server with room", scenarios["hung-calls"], successRate, 40 * second, 40 * second},
		}},
	}
}

func chartOfEach(tables []table) (charts []chart) {
	for _, t := range tables {
		for _, s := range t.scenarios {
			charts = append(charts, chart{s.Name, t.contenders, []column{{title: title(s), scenario: s, outcome: lostSoFar}}})
		}
	}
	return charts
}

// A timeAxis has a point for each bin. All three are multiples of storm.Step.
type timeAxis struct{ from, until, bin time.Duration }

func (col column) timeAxis(results []storm.Results) timeAxis {
	until := col.until
	switch {
	case until > 0:
	case col.scenario.Calls == 0:
		until = col.scenario.Duration // all that follows is the tail of retries
	default:
		for _, runs := range results {
			for _, r := range runs {
				until = max(until, r.End+storm.Step)
			}
		}
	}
	const mostPoints = 80
	bin := (until / mostPoints).Truncate(storm.Step) + storm.Step
	return timeAxis{from: -min(until/5, col.scenario.Healthy).Truncate(bin), until: (until + bin - 1).Truncate(bin), bin: bin}
}

// points returns the series as a mean over the runs. A rate stands in the middle of its
// bin, and a running total at the end.
func (a timeAxis) points(s series, runs storm.Results) plotter.XYs {
	counts := make([]float64, (a.until-a.from)/a.bin)
	for _, r := range runs {
		for _, sample := range r.Samples {
			if sample.At >= a.from && sample.At < a.until {
				counts[(sample.At-a.from)/a.bin] += float64(s.count(sample)) / float64(len(runs))
			}
		}
	}
	var points plotter.XYs
	if s.cumulative {
		points = append(points, plotter.XY{X: a.from.Seconds()})
	}
	for i, count := range counts {
		start := a.from + time.Duration(i)*a.bin
		point := plotter.XY{X: (start + a.bin/2).Seconds(), Y: count / a.bin.Seconds()}
		if s.cumulative {
			point = plotter.XY{X: (start + a.bin).Seconds(), Y: points[i].Y + count}
		}
		points = append(points, point)
	}
	return points
}
