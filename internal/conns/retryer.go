package conns

import "context"

// A Retryer is what an adapter needs of a *retry.Standard in order to retire connections.
type Retryer interface {
	// Watch returns that of the retryer's dependency, or nil under KeepConnections.
	Watch() *Watch

	// IsTransient reports whether the retryer classes err as Transient.
	IsTransient(err error) bool

	// Retired tells the retryer's observer of a retirement.
	Retired(ctx context.Context)
}

// Of returns the Retryer of a *retry.Standard. Package retry sets it, and so
// serves retryhttp without exporting names that are of no use to anyone else.
var Of func(standard any) Retryer
