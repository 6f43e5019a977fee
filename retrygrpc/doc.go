// Package retrygrpc retries gRPC calls under a [retry.Standard], and keeps chains of
// services from multiplying retries.
//
// A client passes [DialOptions] to grpc.NewClient. A server that calls other services
// installs [UnaryServerInterceptor] and [StreamServerInterceptor].
//
// # What is retried
//
// A call to any method is retried if it failed with Unavailable or by AttemptTimeout before
// it had a connection, or with ResourceExhausted and a wait in the trailer
// grpc-retry-pushback-ms.
//
// A call to an idempotent method (see [Options] and [Repeatable]) is also retried after any
// other Unavailable or AttemptTimeout, and after any error that names a wait in that trailer
// or in a RetryInfo detail. ResourceExhausted with a wait is a [retry.Throttle].
//
// A pushback that is negative or malformed means that the server wants no retry.
//
// # What the caller gets
//
// The status, headers, trailers and peer are those of the last attempt, except that an ended
// context gives Canceled or DeadlineExceeded. If retries stopped, errors.As finds a
// [*retry.Error]. A grpc.OnFinish callback runs once, with the call's error.
//
// A wait in grpc-retry-pushback-ms moves from the trailers to the error, which then has a
// method RetryAfter() time.Duration. A handler that copied it to its own trailers would tell
// its caller that it had done nothing.
package retrygrpc
