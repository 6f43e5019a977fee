// Package classify reads an error: its class, and what else a retryer needs to know of it. The
// rules are documented on retry.Classify.
//
// It works in two steps:
//
//  1. One walk over the error's tree (walk.go) fills in a traits value with all that matters.
//  2. traits.class (decide.go) applies the rules to those traits, in order.
//
// The walk hands each error to the files that know one source of errors each:
//
//	aws.go       the AWS SDK
//	response.go  any client's error for an HTTP response; vendors.go has what only some clients say
//	rpc.go       gRPC, connect and etcd
//	drivers.go   database drivers and go-redis
//	network.go   packages net, net/http and crypto/tls; text.go has what only their text shows
//	mark.go      this library's own wrappers
//
// This module imports none of those clients and drivers, so it reads their errors by reflection.
// shape.go finds the fields and methods of each type once, and caches them.
package classify
