package main

import (
	"bytes"
	"image/color"
	"os"
	"path/filepath"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	vgdraw "gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/retryquota/retryquota/lab/storm"
)

// styles are in the order of storm.Contenders. The models are dashed.
var styles = []vgdraw.LineStyle{
	{Color: color.RGBA{170, 170, 170, 255}, Width: 4},
	{Color: color.RGBA{213, 94, 0, 255}, Width: 2.8},
	{Color: color.RGBA{204, 121, 167, 255}, Width: 1.2},
	{Color: color.RGBA{0, 158, 115, 255}, Width: 1.2, Dashes: []vg.Length{4, 2}},
	{Color: color.RGBA{230, 159, 0, 255}, Width: 1.2, Dashes: []vg.Length{4, 2}},
	{Color: color.RGBA{0, 90, 181, 255}, Width: 1.6},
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

// draw writes the scenario's load above its failed calls, with the legend beside them.
func draw(folder string, s storm.Scenario, contenders []storm.Contender, results []storm.Result) error {
	load, failed, legend := plot.New(), plot.New(), plot.NewLegend()
	load.Title.Text = s.Name + ": " + s.Description
	load.Y.Label.Text, failed.Y.Label.Text = "requests a second", "failed calls a second"
	failed.X.Label.Text = "seconds from the start of the fault"

	load.Y.Tick.Marker, failed.Y.Tick.Marker, failed.X.Tick.Marker, load.X.Tick.Marker = plainTicks{}, plainTicks{}, plainTicks{}, plainTicks{}

	// A stream is cut where its calls end, since all that follows is the tail of retries.
	end := int(s.Duration.Seconds())
	for _, r := range results {
		if s.Workers > 0 {
			end = max(end, int(r.End.Seconds())+1)
		}
	}
	// Where lines coincide, the later one shows, so the two that matter most come last.
	for _, i := range []int{0, 2, 3, 4, 1, 5} {
		r := results[i]
		for p, series := range map[*plot.Plot][]int{load: r.RequestsEachSecond, failed: r.FailedEachSecond} {
			var points plotter.XYs
			for second := max(r.FirstSecond, -5); second < max(end, 1); second++ {
				point := plotter.XY{X: float64(second)}
				if at := second - r.FirstSecond; at < len(series) {
					point.Y = float64(series[at])
				}
				points = append(points, point)
			}
			p.Add(&plotter.Line{XYs: points, LineStyle: styles[i]})
			// A batch without waiting fails thousands of calls in its first second.
			if p.Y.Min = 0; s.Workers > 0 {
				p.Y.Max = min(p.Y.Max, float64(s.Workers))
			}
		}
	}
	for i, c := range contenders {
		legend.Add(c.Name, &plotter.Line{LineStyle: styles[i]})
	}

	const width, height, legendWidth = 680, 380, 125
	svg := vgsvg.New(width, height)
	page := vgdraw.New(svg)
	page.SetColor(color.White) // for readers with a dark theme
	page.Fill(page.Path())
	tiles := vgdraw.Tiles{Rows: 2, Cols: 1, PadY: 10, PadTop: 8, PadLeft: 8, PadBottom: 8, PadRight: legendWidth + 10}
	panels := plot.Align([][]*plot.Plot{{load}, {failed}}, tiles, page)
	load.Draw(panels[0][0])
	failed.Draw(panels[1][0])
	legend.Top, legend.Left, legend.Padding = true, true, 4
	legend.Draw(vgdraw.Crop(page, width-legendWidth, 0, 0, -30))

	var out bytes.Buffer
	if _, err := svg.WriteTo(&out); err != nil {
		return err
	}
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, s.Name+".svg"), out.Bytes(), 0o644)
}
