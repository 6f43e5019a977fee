package retry

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/aws/smithy-go/metrics"
)

// MeterObserver returns an Observe function that records these metrics, each with
// the retryer's Name as the attribute "name":
//
//	retryquota.attempts  counter    attempts sent
//	retryquota.retries   counter    retries allowed
//	retryquota.stops     counter    calls stopped, by the attribute "reason"
//	retryquota.retired   counter    connections retired because they kept failing
//	retryquota.delay     histogram  the wait before a retry, in seconds
//	retryquota.held      histogram  how long a retry was held, in seconds, by the attribute "sent"
//	retryquota.balance   gauge      tokens in the quota
//	retryquota.rate      gauge      attempts a second that Adaptive lets through; 0 while it does not pace
//	retryquota.limit     gauge      the most attempts in flight, under Adaptive or MaxInFlight; 0 for no limit
//
// One function can serve many retryers.
func MeterObserver(provider metrics.MeterProvider) (func(context.Context, Event), error) {
	if provider == nil {
		return nil, errors.New("retry: the MeterProvider is nil")
	}
	meter := provider.Meter("github.com/retryquota/retryquota/retry")
	attempts, err1 := meter.Int64Counter("retryquota.attempts", describe("{attempt}", "Attempts sent"))
	retries, err2 := meter.Int64Counter("retryquota.retries", describe("{retry}", "Retries allowed"))
	stops, err3 := meter.Int64Counter("retryquota.stops", describe("{call}", "Calls whose retries were stopped"))
	delay, err4 := meter.Float64Histogram("retryquota.delay", describe("s", "Wait before a retry"))
	held, err5 := meter.Float64Histogram("retryquota.held", describe("s", "Time that a retry was held"))
	balance, err6 := meter.Int64Gauge("retryquota.balance", describe("{token}", "Tokens in the retry quota"))
	rate, err7 := meter.Float64Gauge("retryquota.rate", describe("{attempt}/s", "Rate to which attempts are paced"))
	retired, err8 := meter.Int64Counter("retryquota.retired", describe("{connection}", "Connections retired"))
	limit, err9 := meter.Int64Gauge("retryquota.limit", describe("{attempt}", "Limit on attempts in flight"))
	if err := errors.Join(err1, err2, err3, err4, err5, err6, err7, err8, err9); err != nil {
		return nil, fmt.Errorf("retry: creating instruments: %w", err)
	}
	return func(ctx context.Context, e Event) {
		name := label("name", e.Name)
		if !e.Unsent {
			attempts.Add(ctx, 1, name)
		}
		if e.Outcome == Retrying {
			retries.Add(ctx, 1, name)
			delay.Record(ctx, e.Delay.Seconds(), name)
		}
		if e.Outcome == Retired {
			retired.Add(ctx, 1, name)
		}
		if e.Held > 0 {
			held.Record(ctx, e.Held.Seconds(), name, label("sent", strconv.FormatBool(!e.Unsent)))
		}
		if e.Reason != 0 {
			stops.Add(ctx, 1, name, label("reason", e.Reason.String()))
		}
		if e.HasRate {
			rate.Sample(ctx, e.Rate, name)
		}
		if e.HasRate || e.Limit > 0 {
			limit.Sample(ctx, int64(e.Limit), name)
		}
		if e.HasBalance {
			balance.Sample(ctx, int64(min(uint64(e.Balance), math.MaxInt64)), name)
		}
	}, nil
}

func describe(unit, description string) metrics.InstrumentOption {
	return func(o *metrics.InstrumentOptions) { o.UnitLabel, o.Description = unit, description }
}

func label(key, value string) metrics.RecordMetricOption {
	return func(o *metrics.RecordMetricOptions) { o.Properties.Set(key, value) }
}
