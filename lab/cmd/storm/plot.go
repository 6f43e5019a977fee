package main

import (
	"bytes"
	"fmt"
	"image/color"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/retryquota/retryquota/lab/storm"
)

// write runs the chart's scenarios, and draws them into a file in folder.
func (c chart) write(t *testing.T, folder string, seeds int) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	var upper, lower []*plot.Plot
	for _, col := range c.columns {
		results := compete(t, col.scenario, c.contenders, seeds)
		requests, outcome := c.panel(col, requestRate, results), c.panel(col, col.outcome, results)
		requests.Title.Text, outcome.X.Label.Text = col.title, "seconds"
		upper, lower = append(upper, requests), append(lower, outcome)
	}
	panels := [][]*plot.Plot{upper, lower}

	svg := vgsvg.New(780, 460)
	page := draw.New(svg)
	page.SetColor(color.White) // for readers with a dark theme
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: len(panels), Cols: len(c.columns), PadX: 24, PadY: 14, PadTop: 10, PadLeft: 8, PadBottom: 8, PadRight: 14}
	for row, canvases := range plot.Align(panels, tiles, page) {
		for i, canvas := range canvases {
			panels[row][i].Draw(canvas)
		}
	}
	var out bytes.Buffer
	if _, err := svg.WriteTo(&out); err != nil {
		return err
	}
	// Few readers have the font that the text was measured in. These have the same widths.
	text := bytes.ReplaceAll(out.Bytes(), []byte("Liberation Sans"), []byte("Liberation Sans,Arial,Helvetica,sans-serif"))
	return os.WriteFile(filepath.Join(folder, c.name+".svg"), text, 0o644)
}

func (c chart) panel(col column, s series, results []storm.Results) *plot.Plot {
	p, axis := newPanel(), col.timeAxis(results)
	p.Y.Label.Text = s.label
	if col.shaded > 0 {
		p.Add(shade{col.shaded.Seconds()})
	}
	for i, runs := range results {
		line := &plotter.Line{XYs: axis.points(s, runs), LineStyle: c.style(i)}
		p.Add(line)
		p.Legend.Add(c.contenders[i].Name+": "+fmt.Sprintf(s.format, s.figure.Format(runs.Mean(s.figure))), line)
	}
	// The legend gets room of its own above the lines.
	legendShare := 0.075*float64(len(results)) + 0.04
	p.Y.Min, p.Y.Max = 0, max(p.Y.Max, 1)/(1-legendShare)
	p.X.Min, p.X.Max = axis.from.Seconds(), axis.until.Seconds()
	return p
}

func newPanel() *plot.Plot {
	sans := func(size vg.Length) font.Font { return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size} }
	p := plot.New()
	p.Title.TextStyle.Font, p.Title.Padding = sans(12), 8
	p.Legend.TextStyle.Font = sans(10)
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.YOffs, p.Legend.Padding = true, true, 4, -3, 3
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Label.TextStyle.Font, axis.Label.Padding = sans(11), 4
		axis.Tick.Label.Font, axis.Tick.Marker, axis.Tick.Length = sans(10), roundTicks{}, 4
	}
	return p
}

// style returns the line of contender i. Earlier lines are wider, so that they still show
// where later ones cover them.
func (c chart) style(i int) draw.LineStyle {
	switch name := c.contenders[i].Name; {
	case i == len(c.contenders)-1:
		return draw.LineStyle{Color: color.RGBA{0, 90, 181, 255}, Width: 1.8}
	case name == storm.NoQuota().Name:
		return draw.LineStyle{Color: color.RGBA{165, 165, 165, 255}, Width: 4.5}
	case name == storm.AWS().Name, name == storm.AWSAdaptive().Name:
		return draw.LineStyle{Color: color.RGBA{240, 140, 30, 255}, Width: 3.4}
	}
	colors := []color.RGBA{{204, 121, 167, 255}, {0, 158, 115, 255}, {60, 60, 60, 255}}
	return draw.LineStyle{Color: colors[i%len(colors)], Width: 1.2, Dashes: []vg.Length{4, 2}}
}

// A shade tints a panel from time 0 on, for as long as the fault lasts.
type shade struct{ seconds float64 }

func (s shade) Plot(c draw.Canvas, p *plot.Plot) {
	x, _ := p.Transforms(&c)
	area := c.Rectangle
	area.Min.X, area.Max.X = x(0), x(s.seconds)
	c.SetColor(color.RGBA{253, 238, 236, 255})
	c.Fill(area.Path())
}

// roundTicks marks the multiples of 1, 2 or 5 times a power of ten. The default ticks can
// leave out 0, where the fault begins.
type roundTicks struct{}

func (roundTicks) Ticks(low, high float64) (ticks []plot.Tick) {
	const mostSteps = 7
	least := (high - low) / mostSteps
	power := math.Pow(10, math.Floor(math.Log10(least)))
	step := 10 * power
	for _, multiple := range []float64{5, 2, 1} {
		if multiple*power >= least {
			step = multiple * power
		}
	}
	for n := int(math.Ceil(low / step)); float64(n)*step <= high; n++ {
		value := float64(n) * step
		ticks = append(ticks, plot.Tick{Value: value, Label: strconv.FormatFloat(value, 'g', 8, 64)})
	}
	return ticks
}
