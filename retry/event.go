package retry

import "time"

// An Outcome is what a retryer decided.
type Outcome int

const (
	// Succeeded ends a call whose attempt succeeded.
	Succeeded Outcome = iota
	// Failed ends a call whose attempt failed with a [Fatal] error.
	Failed
	// Retrying follows a failed attempt when a retry has been allowed.
	Retrying
	// Stopped ends a call whose failed attempt is not retried, for a [Reason].
	Stopped
	// Abandoned ends a call whose next attempt was not sent after all.
	Abandoned
	// Retired says that a connection is being closed because it keeps failing; see KeepConnections
	// in [StandardOptions]. The event is about no attempt, so it is Unsent.
	Retired
)

// String returns the outcome as a label, such as "retrying".
func (o Outcome) String() string {
	return nameOf("Outcome", int(o), "succeeded", "failed", "retrying", "stopped", "abandoned", "retired")
}

// An Event describes one decision of a retryer. There is one after each attempt,
// and one for each attempt that is not sent after all.
//
// Under the AWS SDK without [Standard.Attach], a retryer sees less: Attempt and Took are 0,
// Delay is only the server's hint, and there is no event for a Fatal error or for
// the last allowed attempt's failure.
type Event struct {
	Name    string // the retryer's
	Attempt int    // the attempts sent so far
	Err     error  // the last attempt's error; nil if it succeeded
	Class   Class  // of Err

	Outcome Outcome
	Reason  Reason // why the call was Stopped or Abandoned; 0 after [Call.Abandon]

	// Delay is the wait before the retry, when Retrying.
	Delay time.Duration

	// Took is how long the attempt took, or 0 if it is Unsent.
	Took time.Duration

	// Held is how long the attempt was held because the dependency was down.
	Held time.Duration

	// Rate is the attempts a second that Adaptive lets through, or 0 while it does not
	// pace. HasRate says that Adaptive is set.
	Rate    float64
	HasRate bool

	// Limit is the most attempts in flight that Adaptive and MaxInFlight allow, or 0 for no limit.
	Limit int

	// Unsent says that the event is about an attempt that was not sent: it was Abandoned,
	// or could not pay after its hold. Err is then that of the attempt before.
	Unsent bool

	// Cost is the price of a retry: charged when Retrying, refused when Stopped by
	// the quota, and otherwise refunded. A retry that is held pays when it goes, and
	// in an outage may then pay more.
	Cost uint

	// Balance is what the quota holds afterwards, if HasBalance.
	Balance    uint
	HasBalance bool
}
