package metrics

import (
	"context"
	"fmt"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/smithy-go/metrics"
	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel/attribute"
	otel "go.opentelemetry.io/otel/metric"
	otelsdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/retryquota/retryquota/ratelimit"
	"github.com/retryquota/retryquota/retry"
)

// bridge puts OpenTelemetry behind smithy-go's interfaces, for the instruments in use.
type (
	bridge      struct{ provider otel.MeterProvider }
	bridgeMeter struct {
		metrics.Meter
		meter otel.Meter
	}
	record[N any] func(context.Context, N, otel.MeasurementOption)
)

func (b bridge) Meter(scope string, _ ...metrics.MeterOption) metrics.Meter {
	return bridgeMeter{meter: b.provider.Meter(scope)}
}

func unit(opts []metrics.InstrumentOption) otel.InstrumentOption {
	var o metrics.InstrumentOptions
	for _, opt := range opts {
		opt(&o)
	}
	return otel.WithUnit(o.UnitLabel)
}

func (m bridgeMeter) Int64Counter(name string, opts ...metrics.InstrumentOption) (metrics.Int64Counter, error) {
	c, err := m.meter.Int64Counter(name, unit(opts))
	return record[int64](func(ctx context.Context, n int64, o otel.MeasurementOption) { c.Add(ctx, n, o) }), err
}

func (m bridgeMeter) Int64Gauge(name string, opts ...metrics.InstrumentOption) (metrics.Int64Gauge, error) {
	g, err := m.meter.Int64Gauge(name, unit(opts))
	return record[int64](func(ctx context.Context, n int64, o otel.MeasurementOption) { g.Record(ctx, n, o) }), err
}

func (m bridgeMeter) Float64Gauge(name string, opts ...metrics.InstrumentOption) (metrics.Float64Gauge, error) {
	g, err := m.meter.Float64Gauge(name, unit(opts))
	return record[float64](func(ctx context.Context, n float64, o otel.MeasurementOption) { g.Record(ctx, n, o) }), err
}

func (m bridgeMeter) Float64Histogram(name string, opts ...metrics.InstrumentOption) (metrics.Float64Histogram, error) {
	h, err := m.meter.Float64Histogram(name, unit(opts))
	return record[float64](func(ctx context.Context, n float64, o otel.MeasurementOption) { h.Record(ctx, n, o) }), err
}

func (r record[N]) Add(ctx context.Context, n N, opts ...metrics.RecordMetricOption) {
	var o metrics.RecordMetricOptions
	for _, opt := range opts {
		opt(&o)
	}
	var attrs []attribute.KeyValue
	for key, value := range o.Properties.Values() {
		attrs = append(attrs, attribute.String(key.(string), value.(string)))
	}
	r(ctx, n, otel.WithAttributes(attrs...))
}

func (r record[N]) Sample(ctx context.Context, n N, opts ...metrics.RecordMetricOption) {
	r.Add(ctx, n, opts...)
}
func (r record[N]) Record(ctx context.Context, n N, opts ...metrics.RecordMetricOption) {
	r.Add(ctx, n, opts...)
}

func TestMeterObserverWithOpenTelemetry(t *testing.T) {
	reader := otelsdk.NewManualReader()
	observe, err := retry.MeterObserver(bridge{otelsdk.NewMeterProvider(otelsdk.WithReader(reader))})
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		named := func(name string) *retry.Standard {
			return retry.NewStandard(func(o *retry.StandardOptions) {
				o.Name, o.Observe, o.Backoff, o.RateLimiter = name, observe, fixedBackoff(2*time.Second), ratelimit.NewTokenRateLimit(40)
			})
		}
		fail := func(context.Context) (int, error) { return 0, context.DeadlineExceeded }
		orders := named("orders")
		for range 3 {
			_, _ = retry.Do(t.Context(), orders, fail)
		}
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, _ = retry.Do(ctx, named("users"), fail)

		// After six failures the dependency is down, and a retry is held until it goes as a probe.
		stock := named("stock").With(func(o *retry.StandardOptions) { o.Backoff = fixedBackoff(time.Second) })
		for range 5 {
			call := stock.Begin(t.Context())
			_ = call.Final(context.DeadlineExceeded)
		}
		call := stock.Begin(t.Context())
		_, _ = call.Next(context.DeadlineExceeded)
		_, _ = call.Next(nil)

		paced := retry.NewStandard(func(o *retry.StandardOptions) {
			o.Name, o.Observe, o.Adaptive, o.MaxAttempts, o.MaxInFlight = "paced", observe, true, 1, 7
		})
		_, _ = retry.Do(t.Context(), paced, func(context.Context) (int, error) { return 0, retry.Mark(context.DeadlineExceeded, retry.Throttle) })
	})

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &collected); err != nil {
		t.Fatal(err)
	}
	got := map[string]string{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		note := func(attrs attribute.Set, value ...any) {
			got[m.Name+" "+attrs.Encoded(attribute.DefaultEncoder())] = fmt.Sprint(value...) + m.Unit
		}
		var points []metricdata.DataPoint[int64]
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			points = data.DataPoints
		case metricdata.Gauge[int64]:
			points = data.DataPoints
		case metricdata.Gauge[float64]:
			for _, p := range data.DataPoints {
				note(p.Attributes, math.Round(p.Value))
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				note(p.Attributes, p.Count, p.Sum)
			}
		}
		for _, p := range points {
			note(p.Attributes, p.Value)
		}
	}
	if diff := cmp.Diff(map[string]string{
		"retryquota.attempts name=orders":                    "5{attempt}",
		"retryquota.attempts name=users":                     "1{attempt}",
		"retryquota.retries name=orders":                     "2{retry}",
		"retryquota.retries name=users":                      "1{retry}",
		"retryquota.stops name=orders,reason=attempts_spent": "1{call}",
		"retryquota.stops name=orders,reason=quota_exceeded": "2{call}",
		"retryquota.stops name=users,reason=canceled":        "1{call}",
		"retryquota.delay name=orders":                       "2 4s",
		"retryquota.delay name=users":                        "1 2s",
		"retryquota.balance name=orders":                     "12{token}",
		"retryquota.attempts name=stock":                     "7{attempt}",
		"retryquota.retries name=stock":                      "1{retry}",
		"retryquota.stops name=stock,reason=not_replayable":  "5{call}",
		"retryquota.delay name=stock":                        "1 1s",
		"retryquota.held name=stock,sent=true":               "1 0.2s",
		"retryquota.balance name=stock":                      "40{token}",
		"retryquota.balance name=users":                      "40{token}",
		"retryquota.attempts name=paced":                     "1{attempt}",
		"retryquota.stops name=paced,reason=attempts_spent":  "1{call}",
		"retryquota.balance name=paced":                      "500{token}",
		"retryquota.limit name=paced":                        "7{attempt}",
		"retryquota.rate name=paced":                         "100{attempt}/s",
	}, got); diff != "" {
		t.Error(diff)
	}
}
