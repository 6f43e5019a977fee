package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/retryquota/retryquota/retry"
)

// buckets are in seconds. OpenTelemetry's own begin with 0 and 5, which hold nearly every wait.
var buckets = []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 60}

func prometheusObserver(registry prometheus.Registerer) func(context.Context, retry.Event) {
	events := promauto.With(registry).NewCounterVec(
		prometheus.CounterOpts{Name: "retry_events_total"}, []string{"name", "outcome", "reason"})
	waits := promauto.With(registry).NewHistogramVec(
		prometheus.HistogramOpts{Name: "retry_wait_seconds", Buckets: buckets}, []string{"name", "kind"})
	return func(_ context.Context, e retry.Event) {
		events.WithLabelValues(e.Name, e.Outcome.String(), e.Reason.String()).Inc()
		if e.Outcome == retry.Retrying {
			waits.WithLabelValues(e.Name, "backoff").Observe(e.Delay.Seconds())
		}
		if e.Held > 0 {
			waits.WithLabelValues(e.Name, "held").Observe(e.Held.Seconds())
		}
	}
}

func otelObserver(meter metric.Meter) (func(context.Context, retry.Event), error) {
	events, err1 := meter.Int64Counter("retry.events")
	waits, err2 := meter.Float64Histogram("retry.wait", metric.WithUnit("s"), metric.WithExplicitBucketBoundaries(buckets...))
	return func(ctx context.Context, e retry.Event) {
		name := attribute.String("name", e.Name)
		events.Add(ctx, 1, metric.WithAttributes(name, attribute.Stringer("outcome", e.Outcome), attribute.Stringer("reason", e.Reason)))
		if e.Outcome == retry.Retrying {
			waits.Record(ctx, e.Delay.Seconds(), metric.WithAttributes(name, attribute.String("kind", "backoff")))
		}
		if e.Held > 0 {
			waits.Record(ctx, e.Held.Seconds(), metric.WithAttributes(name, attribute.String("kind", "held")))
		}
	}, errors.Join(err1, err2)
}

type fixedBackoff time.Duration

func (b fixedBackoff) BackoffDelay(int, error) (time.Duration, error) { return time.Duration(b), nil }

// decideOnTwoRetries reports a retry after 20 ms and one after 2 s, and waits for neither.
func decideOnTwoRetries(observe func(context.Context, retry.Event)) {
	for _, backoff := range []time.Duration{20 * time.Millisecond, 2 * time.Second} {
		call := retry.NewStandard(func(o *retry.StandardOptions) {
			o.Name, o.Observe, o.Backoff = "search", observe, fixedBackoff(backoff)
		}).Begin(context.Background())
		_, _ = call.Decide(retry.Mark(errors.New("busy"), retry.Transient), retry.ReplaySafe)
		call.Abandon()
	}
}

func Example_prometheus() {
	registry := prometheus.NewRegistry()
	decideOnTwoRetries(prometheusObserver(registry))

	page := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(page.Body.String()) {
		for _, part := range []string{`"retrying"`, `le="0.005"`, `le="0.025"`, `le="1"`, `le="2.5"`} {
			if strings.Contains(line, part) {
				fmt.Print(line)
			}
		}
	}
	// Output:
	// retry_events_total{name="search",outcome="retrying",reason="none"} 2
	// retry_wait_seconds_bucket{kind="backoff",name="search",le="0.005"} 0
	// retry_wait_seconds_bucket{kind="backoff",name="search",le="0.025"} 1
	// retry_wait_seconds_bucket{kind="backoff",name="search",le="1"} 1
	// retry_wait_seconds_bucket{kind="backoff",name="search",le="2.5"} 2
}

func Example_openTelemetry() {
	reader := sdkmetric.NewManualReader()
	observe, err := otelObserver(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)).Meter("example"))
	if err != nil {
		panic(err)
	}
	decideOnTwoRetries(observe)
	printHistograms(reader)
	// Output: retry.wait [0 1 0 0 0 0 1 0 0 0]
}

// smithy-go's interfaces cannot carry buckets, so MeterObserver's come from a view.
func Example_meterObserver() {
	reader := sdkmetric.NewManualReader()
	view := sdkmetric.NewView(
		sdkmetric.Instrument{Name: "retryquota.*", Kind: sdkmetric.InstrumentKindHistogram},
		sdkmetric.Stream{Aggregation: sdkmetric.AggregationExplicitBucketHistogram{Boundaries: buckets}},
	)
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader), sdkmetric.WithView(view))
	observe, err := retry.MeterObserver(bridge{provider})
	if err != nil {
		panic(err)
	}
	decideOnTwoRetries(observe)
	printHistograms(reader)
	// Output: retryquota.delay [0 1 0 0 0 0 1 0 0 0]
}

func printHistograms(reader sdkmetric.Reader) {
	var collected metricdata.ResourceMetrics
	if err := reader.Collect(context.Background(), &collected); err != nil {
		panic(err)
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if histogram, ok := m.Data.(metricdata.Histogram[float64]); ok {
			fmt.Println(m.Name, histogram.DataPoints[0].BucketCounts)
		}
	}
}
