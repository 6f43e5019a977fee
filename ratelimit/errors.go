package ratelimit

import "github.com/retryquota/retryquota"

// QuotaExceededError is the error of a quota that cannot pay for a retry.
type QuotaExceededError = retryquota.QuotaExceededError
