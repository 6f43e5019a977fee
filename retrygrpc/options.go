package retrygrpc

import (
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/retryquota/retryquota/retry"
)

// Options configures the client interceptors.
type Options struct {
	// Idempotent reports whether a method, named as in "/package.Service/Method", is safe
	// to run twice. It is asked only after an attempt has failed. The default, also for nil,
	// says so of the methods whose .proto file sets idempotency_level.
	Idempotent func(fullMethod string) bool
}

func declaredIdempotent(fullMethod string) bool {
	name := strings.ReplaceAll(strings.TrimPrefix(fullMethod, "/"), "/", ".")
	descriptor, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	if err != nil {
		return false
	}
	options, _ := descriptor.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN
}

// Repeatable says that one call is safe to run twice, whatever its method. A request
// that carries an ID by which the server drops duplicates is an example.
func Repeatable() grpc.CallOption { return repeatableOption{} }

type repeatableOption struct{ grpc.EmptyCallOption }

// WithOptions changes the retryer's options for one call, as [retry.Standard.With] does.
func WithOptions(optFns ...func(*retry.StandardOptions)) grpc.CallOption {
	return retryerOption{optFns: optFns}
}

type retryerOption struct {
	grpc.EmptyCallOption
	optFns []func(*retry.StandardOptions)
}
