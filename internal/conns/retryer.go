package conns

import "context"

// A Retryer is what an adapter needs of a *retry.Standard in order to retire connections.
type Retryer interface {
	// Tracker returns the Tracker of the retryer's dependency, or nil under KeepConnections.
	Tracker() *Tracker

	// IsTransient reports whether the retryer classes err as Transient.
	IsTransient(err error) bool

	// Retired tells the retryer's observer of a retirement.
	Retired(ctx context.Context)
}

// convert is set once, while package retry is initialized, and holds no state.
var convert func(standard any) Retryer

// Register is how package retry provides [Of]. It so serves retryhttp without exporting names
// that are of no use to anyone else. Register panics if it is called twice.
func Register(of func(standard any) Retryer) {
	if convert != nil {
		panic("conns: Register was called twice")
	}
	convert = of
}

// Of returns the Retryer of a *retry.Standard.
func Of(standard any) Retryer { return convert(standard) }
