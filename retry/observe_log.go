package retry

import (
	"context"
	"log/slog"

	"github.com/retryquota/retryquota/internal/redact"
)

// LogObserver returns an Observe function that writes each [Event] to logger, or to
// slog.Default() if that is nil. A stop or a retired connection is logged at level Warn, a retry
// at Info, and the rest at Debug. URLs in errors lose their user, query and fragment.
func LogObserver(logger *slog.Logger) func(context.Context, Event) {
	if logger == nil {
		logger = slog.Default()
	}
	return func(ctx context.Context, e Event) {
		level := slog.LevelDebug
		switch e.Outcome {
		case Retrying:
			level = slog.LevelInfo
		case Stopped, Retired:
			level = slog.LevelWarn
		}
		if !logger.Enabled(ctx, level) {
			return
		}
		if e.Outcome == Retired {
			logger.LogAttrs(ctx, level, "failing connection retired", slog.String("name", e.Name))
			return
		}
		attrs := append(make([]slog.Attr, 0, 8), slog.String("name", e.Name), slog.Int("attempt", e.Attempt))
		if e.Err != nil {
			attrs = append(attrs, slog.String("error", redact.Error(e.Err)), slog.String("class", e.Class.String()))
		}
		if e.Reason != 0 {
			attrs = append(attrs, slog.String("reason", e.Reason.String()))
		}
		if e.Outcome == Retrying {
			attrs = append(attrs, slog.Duration("delay", e.Delay))
		}
		if e.Held > 0 {
			attrs = append(attrs, slog.Duration("held", e.Held), slog.Bool("sent", !e.Unsent))
		}
		if e.Rate > 0 {
			attrs = append(attrs, slog.Float64("rate", e.Rate))
		}
		if e.Limit > 0 {
			attrs = append(attrs, slog.Int("limit", e.Limit))
		}
		if e.Cost > 0 {
			attrs = append(attrs, slog.Uint64("cost", uint64(e.Cost)))
		}
		if e.HasBalance {
			attrs = append(attrs, slog.Uint64("balance", uint64(e.Balance)))
		}
		logger.LogAttrs(ctx, level, "call "+e.Outcome.String(), attrs...)
	}
}
