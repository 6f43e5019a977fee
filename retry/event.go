package retry

import "time"

// An Outcome is what a retryer decided.
type Outcome int

const (
	// Succeeded ends a call whose attempt succeeded.
	Succeeded Outcome = iota
	// Failed ends a call whose attempt failed with a [Fatal] error.
	Failed
	// Retrying follows a failed attempt when a retry has been paid for.
	Retrying
	// Stopped ends a call whose failed attempt is not retried, for a [Reason].
	Stopped
	// Abandoned ends a call whose next attempt was not sent after all. It is the
	// only outcome that does not stand for an attempt.
	Abandoned
)

// String returns the outcome as a label, such as "retrying".
func (o Outcome) String() string {
	return nameOf("Outcome", int(o), "succeeded", "failed", "retrying", "stopped", "abandoned")
}

// An Event describes one decision of a retryer. There is one after each attempt,
// and one more if the call is [Abandoned].
//
// Under the AWS SDK without [Standard.Attach], a retryer sees less: Attempt is 0,
// Delay is only the server's hint, and there is no event for a Fatal error or for
// the last allowed attempt's failure.
type Event struct {
	Name    string // the retryer's
	Attempt int    // the attempts made so far
	Err     error  // the last attempt's error; nil if it succeeded
	Class   Class  // of Err

	Outcome Outcome
	Reason  Reason // why the call was Stopped, or Abandoned by its context

	// Delay is the wait before the retry, when Retrying.
	Delay time.Duration

	// Cost is the price of a retry: paid when Retrying, refused when Stopped by
	// the quota, and refunded when Succeeded or Abandoned.
	Cost uint

	// Balance is what the quota holds afterwards, if HasBalance.
	Balance    uint
	HasBalance bool
}
