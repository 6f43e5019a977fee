module github.com/retryquota/retryquota

go 1.25

require (
	github.com/aws/smithy-go v1.21.0
	github.com/google/go-cmp v0.7.0
)
