// Package soak runs all the pieces together, on real servers, with faults coming and going.
//
//	go test -race ./lab/soak -v -timeout 20m -soak 10m
package soak
