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
// A first attempt is never blocked, and its success deposits NoRetryIncrement. A
// retry pays before its backoff. If it succeeds, or is never sent, it gets its
// cost back. If it fails in any way, the cost is lost.
//
// # Errors
//
// [Classify] decides which errors are worth a retry, and [Mark] and [After] let
// the failing code decide for itself. A [Fatal] error comes back unchanged. Every
// other stop is an [*Error].
package retry
