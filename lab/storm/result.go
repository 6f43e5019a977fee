package storm

import (
	"math"
	"slices"
	"strconv"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
	"golang.org/x/text/number"
)

// Step is the span of time that a [Sample] covers.
const Step = 100 * time.Millisecond

// A Sample counts the requests that were sent and the calls that ended in one [Step].
type Sample struct {
	At                        time.Duration // when the step begins
	Requests, Successes, Lost int
}

// A Result is what was counted in one run. Read it through a [Figure].
type Result struct {
	Samples []Sample      // in order, for each step in which something happened
	End     time.Duration // of the last call

	// These leave out the healthy time before the fault.
	calls            []call
	mostCallers      int
	othersTurnedAway int
}

type call struct {
	id           callID
	began, took  time.Duration
	longestPause time.Duration // between two attempts
	attempts     int
	failed       bool
	refused      bool // it failed with attempts left
}

func (r *Result) sampleAt(now time.Duration) *Sample {
	at := now.Truncate(Step)
	if at > now { // Truncate rounds the times before the fault up
		at -= Step
	}
	if len(r.Samples) == 0 || r.Samples[len(r.Samples)-1].At != at {
		r.Samples = append(r.Samples, Sample{At: at})
	}
	return &r.Samples[len(r.Samples)-1]
}

// Results are runs that differ in their seed.
type Results []Result

// Mean returns the mean of f over the runs that have it, or NaN if none has.
func (rs Results) Mean(f Figure) float64 {
	var sum, n float64
	for _, r := range rs {
		if v := f.of(r); !math.IsNaN(v) {
			sum, n = sum+v, n+1
		}
	}
	return sum / n
}

// A Figure is a number that sums up the calls that began after the fault did. A figure
// about calls of which there are none, such as the latency of failures, is NaN.
type Figure struct {
	Name     string
	decimals int
	of       func(Result) float64
}

// Format writes a value of f with the precision that suits it.
func (f Figure) Format(v float64) string {
	if math.IsNaN(v) {
		return "none"
	}
	return message.NewPrinter(language.English).Sprint(number.Decimal(v, number.Scale(f.decimals)))
}

// The figures of a run.
var (
	Calls     = Figure{"calls", 0, count(everyCall)}
	Successes = Figure{"successes", 0, count(succeeded)}
	Lost      = Figure{"calls lost", 0, count(failed)}
	LostShare = Figure{"calls lost, %", 0, func(r Result) float64 { return 100 * count(failed)(r) / float64(len(r.calls)) }}
	Refused   = Figure{"lost with attempts left", 0, count(func(c call) bool { return c.refused })}

	Requests      = Figure{"requests", 0, requests}
	Load          = Figure{"requests for each call", 3, func(r Result) float64 { return requests(r) / float64(len(r.calls)) }}
	BusiestSecond = Figure{"busiest second", 0, busiestSecond}

	LastFailure = Figure{"last failure, s", 1, percentile(100, failed, func(c call) float64 { return (c.began + c.took).Seconds() })}
	AllDone     = Figure{"all done, s", 1, func(r Result) float64 { return r.End.Seconds() }}

	MostCallers      = Figure{"most callers waiting at once", 0, func(r Result) float64 { return float64(r.mostCallers) }}
	OthersTurnedAway = Figure{"other requests turned away", 0, func(r Result) float64 { return float64(r.othersTurnedAway) }}
)

// SuccessLatency is a percentile of the time that successful calls took.
func SuccessLatency(p int) Figure { return latency("successes", p, succeeded) }

// FailureLatency is a percentile of the time that lost calls took.
func FailureLatency(p int) Figure { return latency("failures", p, failed) }

func latency(name string, p int, keep func(call) bool) Figure {
	took := func(c call) float64 { return milliseconds(c.took) }
	return Figure{"p" + strconv.Itoa(p) + " of " + name + ", ms", 0, percentile(p, keep, took)}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func everyCall(call) bool   { return true }
func succeeded(c call) bool { return !c.failed }
func failed(c call) bool    { return c.failed }

func count(keep func(call) bool) func(Result) float64 {
	return func(r Result) (n float64) {
		for _, c := range r.calls {
			if keep(c) {
				n++
			}
		}
		return n
	}
}

// percentile finds the least value that p percent of the kept calls do not exceed.
func percentile(p int, keep func(call) bool, value func(call) float64) func(Result) float64 {
	return func(r Result) float64 {
		var values []float64
		for _, c := range r.calls {
			if keep(c) {
				values = append(values, value(c))
			}
		}
		if len(values) == 0 {
			return math.NaN()
		}
		slices.Sort(values)
		return values[(len(values)*p-1)/100]
	}
}

func requests(r Result) (n float64) {
	for _, c := range r.calls {
		n += float64(c.attempts)
	}
	return n
}

func busiestSecond(r Result) float64 {
	sent, most := map[time.Duration]int{}, 0
	for _, sample := range r.Samples {
		if sample.At >= 0 {
			second := sample.At.Truncate(time.Second)
			sent[second] += sample.Requests
			most = max(most, sent[second])
		}
	}
	return float64(most)
}
