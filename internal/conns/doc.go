// Package conns retires connections that keep failing, so that calls leave a sick replica.
//
// net/http cannot be told to drop one connection. But a request with Close set is the last that
// its connection takes, and the pools are predictable: HTTP/1 hands out the connection that was
// freed last, and HTTP/2 the oldest that has room. So after a connection has failed, the next
// request to its host is sent with Close. If that request lands on a healthy connection, it costs a
// handshake, and the sick connection's next failure asks for another retirement.
//
// A [Tracker] decides when to retire a connection, within a budget. [Gates] keep the retirement of an
// HTTP/2 connection from harming the other requests that share it. Each request deals with both
// through an [Attempt].
package conns
