// Package replica tests, on real sockets, what clients do when one replica of a service is sick.
//
// Its tests run for a few seconds. With -full they run longer, beside other clients, and print a table:
//
//	go test ./lab/replica -full -v -timeout 30m
//
// Under -race, add -alone: all the clients at once are too much for a small machine.
package replica
