// Package retry retries failed calls for as long as a shared quota can pay.
//
// Make one [Standard] for each dependency, and use it in any of these ways:
//
//   - [Do] retries a function.
//   - [Standard.Begin] gives a [Call], for a loop of your own.
//   - As the Retryer of an AWS SDK client, best together with [Standard.Attach].
//   - [Standard.Attach] alone adds retries to a plain smithy-go stack.
//
// # Accounting
//
// The quota never refuses a first attempt, and its success deposits NoRetryIncrement. A
// retry pays before its backoff. It loses its cost if it fails in a way that suggests
// an unhealthy dependency, and otherwise gets it back. An answer that blames the request,
// such as a 404, counts as a success, and so do a [Conflict] and [Progress].
//
// # Holding
//
// When several attempts in a row have failed, the dependency is down, and retries are
// held for up to MaxHold. They go when other calls succeed again, so a short restart
// loses next to no calls, and an outage sees next to no retries.
//
// # Pacing
//
// With the option Adaptive, the first throttle starts a search for the rate that the
// dependency accepts, and all attempts wait for their turn at that rate. Use it for batch jobs.
//
// # Errors
//
// [Classify] decides which errors are worth a retry, and one that it does not know is
// not. [Mark] and [After] let the failing code decide for itself. A [Fatal] error comes
// back unchanged. Every other stop is an [*Error].
package retry
