package main

import (
	"bytes"
	"image/color"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/retryquota/retryquota/lab/storm"
)

// A chart is one SVG file, with its columns side by side.
type chart struct {
	name       string
	contenders []storm.Contender
	columns    []column
}

// A column shows a scenario's requests above its lost calls.
type column struct {
	title    string
	scenario storm.Scenario
	until    time.Duration // where the time axis ends, or 0 to show the whole scenario
}

// standardCharts returns the few charts of the docs. It needs all the standard tables.
func standardCharts(tables []table) []chart {
	scenarios := map[string]storm.Scenario{}
	for _, t := range tables {
		for _, s := range t.scenarios {
			scenarios[s.Name] = s
		}
	}
	usual := []storm.Contender{storm.NoQuota(), storm.AWS(), storm.Ours()}
	return []chart{
		{"restart-and-outage", usual, []column{
			{"A restart: 503s for 1.5 s, at 500 calls a second", scenarios["restart"], 5 * time.Second},
			{"An outage: the first 15 s of a minute of 503s", scenarios["outage"], 15 * time.Second},
		}},
		{"overload-and-stall", usual, []column{
			{"Overload: 600 calls a second, and a limit of 400", scenarios["overload"], 20 * time.Second},
			{"A queue stalls for 3 s, and requests time out", scenarios["stall"], 20 * time.Second},
		}},
		{"changing-limits", storm.AdaptiveContenders(), []column{
			{"A batch job; the limit rises from 50/s to 500/s", scenarios["rising-limit"], 0},
			{"A batch job; the limit falls from 500/s to 50/s", scenarios["falling-limit"], 0},
		}},
	}
}

func chartOfEach(tables []table) (charts []chart) {
	for _, t := range tables {
		for _, s := range t.scenarios {
			charts = append(charts, chart{s.Name, t.contenders, []column{{title: title(s), scenario: s}}})
		}
	}
	return charts
}

// style returns the line of contender i. The last is retryquota. Earlier lines are wider,
// so that they still show where later ones cover them.
func (c chart) style(i int) draw.LineStyle {
	switch name := c.contenders[i].Name; {
	case i == len(c.contenders)-1:
		return draw.LineStyle{Color: color.RGBA{0, 90, 181, 255}, Width: 1.8}
	case name == storm.NoQuota().Name:
		return draw.LineStyle{Color: color.RGBA{175, 175, 175, 255}, Width: 4}
	case name == storm.AWS().Name, name == storm.AWSAdaptive().Name:
		return draw.LineStyle{Color: color.RGBA{230, 120, 20, 255}, Width: 2.8}
	}
	colors := []color.RGBA{{204, 121, 167, 255}, {0, 158, 115, 255}, {60, 60, 60, 255}}
	return draw.LineStyle{Color: colors[i%len(colors)], Width: 1.2, Dashes: []vg.Length{4, 2}}
}

// A row is what one panel of each column shows.
type row struct {
	label string
	count func(storm.Sample) int
	total storm.Figure // for the legend
}

var rows = []row{
	{"requests a second", func(s storm.Sample) int { return s.Requests }, storm.Requests},
	{"calls lost a second", func(s storm.Sample) int { return s.Lost }, storm.Lost},
}

func (c chart) write(t *testing.T, folder string, seeds int) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	panels := make([][]*plot.Plot, len(rows))
	for i, col := range c.columns {
		results := compete(t, col.scenario, c.contenders, seeds)
		for j, row := range rows {
			panels[j] = append(panels[j], c.panel(col, row, results))
		}
		panels[0][i].Title.Text = col.title
		panels[len(rows)-1][i].X.Label.Text = "seconds from the start of the fault"
	}

	svg := vgsvg.New(760, 440)
	page := draw.New(svg)
	page.SetColor(color.White) // for readers with a dark theme
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: len(rows), Cols: len(c.columns), PadX: 24, PadY: 12, PadTop: 8, PadLeft: 8, PadBottom: 8, PadRight: 12}
	for j, canvases := range plot.Align(panels, tiles, page) {
		for i, canvas := range canvases {
			panels[j][i].Draw(canvas)
		}
	}
	var out bytes.Buffer
	if _, err := svg.WriteTo(&out); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, c.name+".svg"), out.Bytes(), 0o644)
}

func (c chart) panel(col column, row row, results []storm.Results) *plot.Plot {
	p := plot.New()
	p.Y.Label.Text = row.label
	p.X.Tick.Marker, p.Y.Tick.Marker = plainTicks{}, plainTicks{}
	p.Legend.Top, p.Legend.TextStyle.Font.Size = true, 10
	axis := col.timeAxis(results)
	for i, runs := range results {
		line := &plotter.Line{XYs: axis.rates(runs, row.count), LineStyle: c.style(i)}
		p.Add(line)
		p.Legend.Add(c.contenders[i].Name+": "+row.total.Format(runs.Mean(row.total))+" "+row.total.Name, line)
	}
	// The legend gets room of its own above the lines.
	legendShare := 0.07*float64(len(results)) + 0.03
	p.Y.Min, p.Y.Max = 0, max(p.Y.Max, 1)/(1-legendShare)
	p.X.Min, p.X.Max = axis.from.Seconds(), axis.until.Seconds()
	return p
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
	return timeAxis{from: -min(until/5, col.scenario.Healthy).Truncate(bin), until: max(until.Truncate(bin), bin), bin: bin}
}

// rates returns the count for each second, as a mean over the runs and over each bin.
func (a timeAxis) rates(runs storm.Results, count func(storm.Sample) int) plotter.XYs {
	points := make(plotter.XYs, (a.until-a.from)/a.bin)
	for i := range points {
		points[i].X = (a.from + time.Duration(i)*a.bin + a.bin/2).Seconds()
	}
	for _, r := range runs {
		for i, sample := range r.Samples {
			if at := r.Start + time.Duration(i)*storm.Step; at >= a.from && at < a.until {
				points[(at-a.from)/a.bin].Y += float64(count(sample)) / a.bin.Seconds() / float64(len(runs))
			}
		}
	}
	return points
}

// plainTicks labels whole numbers without decimals.
type plainTicks struct{}

func (plainTicks) Ticks(low, high float64) []plot.Tick {
	ticks := plot.DefaultTicks{}.Ticks(low, high)
	for i, tick := range ticks {
		if !tick.IsMinor() {
			ticks[i].Label = strconv.FormatFloat(tick.Value, 'g', 8, 64)
		}
	}
	return ticks
}
