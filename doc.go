// Package retryquota stops retry storms.
//
// Retries save calls in a blip and kill services in an outage. A retry quota,
// shared by all calls to one dependency, allows the first and stops the second:
// each retry costs tokens, a retry that succeeds gets them back, and a call that
// succeeds at once earns a few. When retries stop helping, the quota drains and
// calls fail after one attempt, with a [QuotaExceededError]. First attempts are
// never blocked.
//
// This package holds only that error. Pick a package by the job:
//
//   - [github.com/retryquota/retryquota/retry] retries any function, an AWS SDK
//     client or a smithy-go stack.
//   - [github.com/retryquota/retryquota/retryhttp] retries for an http.Client.
//   - [github.com/retryquota/retryquota/ratelimit] has the quotas themselves,
//     which also fit the AWS SDK's own retryer.
//   - [github.com/retryquota/retryquota/budget] limits first attempts to a rate,
//     in one process.
//   - [github.com/retryquota/retryquota/window] limits them to a count in a
//     sliding window, for each key, in one process or many.
//
// The module github.com/retryquota/retryquota/stores shares a window or a quota
// through Redis, Valkey or Memcached.
package retryquota
