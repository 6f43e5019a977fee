// Package retryquota stops retry storms.
//
// Retries save calls in a blip and kill services in an outage. A retry quota,
// shared by all calls to one dependency, allows retries in a blip and stops them in an outage:
// each retry costs tokens, a retry that succeeds gets them back, and a call that
// succeeds at once earns one. When retries stop helping, the quota drains and
// calls fail after one attempt, with a [QuotaExceededError]. The quota never refuses
// a first attempt. While the dependency seems to be down, retries are
// held back for a moment, so even a single call rides out a short restart.
//
// This package holds only that error. Pick a package by the job:
//
//   - [github.com/retryquota/retryquota/retry] retries any function, an AWS SDK
//     client or a smithy-go stack. It can also slow down to what a dependency can take.
//   - [github.com/retryquota/retryquota/retryhttp] retries for an http.Client.
//   - [github.com/retryquota/retryquota/retrysql] retries database transactions.
//   - [github.com/retryquota/retryquota/ratelimit] has the quotas themselves,
//     which also fit the AWS SDK's own retryer.
//   - [github.com/retryquota/retryquota/budget] limits first attempts to a rate,
//     in one process.
//   - [github.com/retryquota/retryquota/window] limits them to a count in a
//     sliding window, for each key, in one process or many.
//
// Two modules stand beside this one. github.com/retryquota/retryquota/retrygrpc retries
// gRPC calls, and github.com/retryquota/retryquota/stores shares a window or a quota
// through Redis, Valkey or Memcached.
package retryquota
