// Package retrygrpc retries gRPC calls under a [retry.Standard], and keeps chains of
// services from multiplying retries.
//
// A client passes [DialOptions] to grpc.NewClient. A server that calls other services
// installs [UnaryServerInterceptor] and [StreamServerInterceptor].
//
// # What is retried
//
// A call to any method is retried if it failed with Unavailable or by AttemptTimeout before
// it had a connection. It is also retried after ResourceExhausted with a wait in the trailer
// grpc-retry-pushback-ms, unless the server sent headers first. A RetryInfo detail does not show
// that the server did nothing, since a handler can do its work and then return another service's.
//
// A call to an idempotent method (see [Options] and [Repeatable]) is also retried after any
// other Unavailable or AttemptTimeout, after a stream that was reset or ended without a status,
// and after any error that names a wait in that trailer or in a RetryInfo. The trailer overrules
// the detail. ResourceExhausted with a wait is a [retry.Throttle].
//
// A pushback that is negative or malformed means that the server wants no retry.
//
// Aborted alone is not retried, since the caller must start its whole transaction again. Use
// [retry.Do] for that.
//
// To retry other codes, set the retryer's Classify, and fall back on [Classify]. It is asked about
// every failure but a throttle. What it calls a Throttle or a Conflict is retried for any method,
// unless the server sent headers, or a RetryInfo and no pushback.
//
// The server's wait is the least that a retry waits; a longer backoff still applies. A wait above
// MaxHint, or past the deadline, ends the call at once with the server's status.
//
// The server gets grpc-previous-rpc-attempts with each retry.
//
// # What the caller gets
//
// The status, headers, trailers and peer are those of the last attempt, except that an ended
// context gives Canceled or DeadlineExceeded, and AttemptTimeout gives the latter. If retries
// stopped, errors.As finds a [*retry.Error]. A grpc.OnFinish callback runs once, with the call's error.
//
// A wait in grpc-retry-pushback-ms moves from the trailers to the error, which then has a
// method RetryAfter() time.Duration. A handler that copied it to its own trailers would tell
// its caller that it had done nothing.
//
// # Beside grpc-go's own settings
//
// A timeout in the service config is beneath the interceptors. It limits each attempt, not the
// call, and an attempt that reaches it is not retried: use AttemptTimeout and the context instead.
// With grpc.WaitForReady, an attempt waits for a connection until one of those two ends it.
package retrygrpc
