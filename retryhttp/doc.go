// Package retryhttp gives an http.Client retries, with a quota for each host.
//
//	client := &http.Client{Transport: retryhttp.NewTransport(nil)}
//
// It retries network faults and the responses that [Check] rejects, and waits as long as
// their headers ask. A request that is not idempotent is retried only when the server
// cannot have acted on it: it was throttled, or it never arrived. GET, HEAD, OPTIONS,
// TRACE, PUT and DELETE are idempotent, and so is any request with an Idempotency-Key or
// X-Idempotency-Key header that is not empty. A key with a nil value vouches for a request,
// and is not sent.
//
// A request never arrived if it got no connection, if the TLS handshake broke or timed out, if
// an HTTP/2 server says that it did not process the stream, or if golang.org/x/oauth2 could
// get no token for it. One that the base has followed a redirect for did arrive. A base that wraps another
// may be failing over, so there a request that has had a connection counts as arrived if a second dial fails.
//
// A connection that keeps failing is retired, so that calls leave a sick replica; see
// [retry.StandardOptions.KeepConnections].
//
// For servers, [Handler] keeps retries from multiplying along a chain of services.
package retryhttp
