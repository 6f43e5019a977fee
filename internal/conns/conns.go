// Package conns retires connections that keep failing, so that calls leave a sick replica.
package conns

// A Watch follows the connections to one dependency. The zero value is ready for use.
type Watch struct{}
