// Package replica tests what clients do when one replica of a service is sick.
//
// Its tests are short, and those that count lost calls run in fake time. With -full they all run on
// real sockets, for longer and beside other clients, and print a table:
//
//	go test ./lab/replica -full -v -timeout 30m
//
// Under -race, add -alone: all the clients at once are too much for a small machine.
package replica
