module github.com/retryquota/retryquota/lab/oldsdk

go 1.25

require (
	github.com/aws/aws-sdk-go-v2 v1.36.3
	github.com/aws/aws-sdk-go-v2/service/sfn v1.35.5
	github.com/aws/aws-sdk-go-v2/service/sqs v1.38.5
	github.com/aws/aws-sdk-go-v2/service/swf v1.28.4
	github.com/aws/smithy-go v1.22.2
	github.com/retryquota/retryquota v0.0.0
)

require (
	github.com/aws/aws-sdk-go-v2/internal/configsources v1.3.34 // indirect
	github.com/aws/aws-sdk-go-v2/internal/endpoints/v2 v2.6.34 // indirect
)

replace github.com/retryquota/retryquota => ../../
