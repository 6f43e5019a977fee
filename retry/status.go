package retry

// A Status is what a retryer knows of its dependency at one moment.
type Status struct {
	// Down says that the latest attempts have failed too often for chance. It ends with a success,
	// or after 5 s without a failure. Throttles are failures, except under Adaptive. An attempt that
	// the caller's own deadline ends is none, so set AttemptTimeout to see a dependency that hangs.
	// Under the AWS SDK it needs [Standard.Attach].
	Down bool

	Held    int     // retries that wait for the dependency to come back
	Waiting int     // calls that wait under Adaptive or MaxInFlight
	Rate    float64 // as in [Event]
	Limit   int     // the most attempts in flight; 0 for no limit

	// Balance is what the quota holds, if HasBalance.
	Balance    uint
	HasBalance bool
}

// Status returns what r knows of its dependency at this moment, for a gate page or a gauge.
func (r *Standard) Status() Status {
	state := r.gateState()
	limit, waiting := r.limiter.Status()
	s := Status{
		Down:    state.Down || state.Outage,
		Held:    state.Held,
		Waiting: waiting + r.pacer.Waiting(),
		Rate:    r.pacer.Rate(),
		Limit:   limit,
	}
	s.Balance, s.HasBalance = r.balance()
	return s
}
