// Package oldsdk tests retryquota on aws-sdk-go-v2 v1.36.3, whose retry loop differs from
// today's, and on a smithy-go whose stacks are built differently. It is a module outside
// go.work, which would upgrade both: run its tests with GOWORK=off.
package oldsdk
