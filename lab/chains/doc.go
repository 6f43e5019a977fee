// Package chains runs chains of services on loopback, over HTTP, gRPC and a mix, and counts
// the requests that reach each tier.
package chains
