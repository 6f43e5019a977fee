package classify

import (
	"net/http"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// noteAWS notes err if it is the AWS SDK's error for a service's answer, and reports whether it is.
// Those errors say everything by their methods, so they need no reflection.
func (t *traits) noteAWS(err error) bool {
	api, isAPIError := err.(smithy.APIError)
	_, hasResponse := err.(interface{ HTTPResponse() *smithyhttp.Response })
	if !isAPIError && !hasResponse {
		return false
	}
	if t.api == nil {
		t.api = api
	}
	if e, ok := err.(statusError); ok && t.status == 0 {
		t.status = ask(e.HTTPStatusCode)
		t.statusClass = OfStatus(t.status)
	}
	return true
}

// sdkRetriesStatus reports whether the AWS SDK retries a service's error for its status alone. It
// retries fewer statuses than we do, and goes by the code of a 429 that the service has modeled.
func sdkRetriesStatus(status int, api smithy.APIError) bool {
	if status == http.StatusTooManyRequests {
		_, unmodeled := api.(*smithy.GenericAPIError)
		return unmodeled
	}
	return http.StatusInternalServerError <= status && status <= http.StatusGatewayTimeout
}

// ofAWSCode returns the class of an AWS service's error code.
func ofAWSCode(code string) Class {
	switch code {
	case "ExpiredToken", "InvalidToken", "RequestTimeout", "RequestTimeoutException":
		return Transient
	case "BandwidthLimitExceeded", "EC2ThrottledException", "LimitExceededException",
		"PriorRequestNotComplete", "ProvisionedThroughputExceededException",
		"RequestLimitExceeded", "RequestThrottled", "RequestThrottledException",
		"SlowDown", "ThrottledException", "Throttling", "ThrottlingException",
		"TooManyRequestsException", "TransactionInProgressException":
		return Throttle
	}
	return Fatal
}

// IsSDKGiveUp reports whether err itself is one of the AWS SDK's errors for giving up.
func IsSDKGiveUp(err error) bool { return err != nil && shapeOf(err).isSDKGiveUp() }

func (s *shape) isSDKGiveUp() bool {
	const aws = "github.com/aws/aws-sdk-go-v2/aws/"
	return s.name == aws+"retry.MaxAttemptsError" || s.name == aws+"ratelimit.QuotaExceededError"
}
