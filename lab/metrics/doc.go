// Package metrics has the examples in which a retryer's events reach Prometheus and OpenTelemetry.
package metrics
