module github.com/retryquota/retryquota/retrygrpc

go 1.25

require (
	github.com/retryquota/retryquota v0.0.0-20270102173835-8377ac4c2e3e
	google.golang.org/genproto/googleapis/rpc v0.0.0-20251029180050-ab9386a59fda
	google.golang.org/grpc v1.78.0
	google.golang.org/protobuf v1.36.10
)

require (
	github.com/aws/smithy-go v1.21.0 // indirect
	golang.org/x/net v0.47.0 // indirect
	golang.org/x/sys v0.38.0 // indirect
	golang.org/x/text v0.31.0 // indirect
)
