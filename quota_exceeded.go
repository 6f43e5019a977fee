package retryquota

import (
	"fmt"
	"reflect"
)

// QuotaExceededError reports that a retry quota could not pay for a retry.
// It is the client's own decision, not an answer from the server.
// It is returned by value.
type QuotaExceededError struct {
	Available uint // tokens in the quota when it refused
	Requested uint // the cost of the retry
}

// Error returns the text that the AWS SDK uses for the same event, so that
// searches and alerts written for it keep working.
func (e QuotaExceededError) Error() string {
	return fmt.Sprintf("retry quota exceeded, %d available, %d requested", e.Available, e.Requested)
}

// RetryableError returns false, which tells an enclosing retry loop to stop too.
func (QuotaExceededError) RetryableError() bool { return false }

// As lets errors.As fill in the AWS SDK's ratelimit.QuotaExceededError.
func (e QuotaExceededError) As(target any) bool {
	// The type is known by name, so that this module need not import the SDK.
	dst := reflect.ValueOf(target)
	if dst.Kind() != reflect.Pointer || dst.IsNil() {
		return false
	}
	t, src := dst.Type().Elem(), reflect.ValueOf(e)
	if t.Name() != "QuotaExceededError" || t.PkgPath() != "github.com/aws/aws-sdk-go-v2/aws/ratelimit" || !src.CanConvert(t) {
		return false
	}
	dst.Elem().Set(src.Convert(t))
	return true
}
