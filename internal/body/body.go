// Package body ties a response body to the context of the attempt that got it.
package body

import "io"

// OnClose returns body, changed so that closing it also calls closed. A body that can be
// written to, as after 101 Switching Protocols, still can.
func OnClose(body io.ReadCloser, closed func()) io.ReadCloser {
	b := &notifying{body, closed}
	switch w := body.(type) {
	case halfCloser:
		return struct {
			io.ReadCloser
			halfCloser
		}{b, w}
	case io.Writer:
		return struct {
			io.ReadCloser
			io.Writer
		}{b, w}
	}
	return b
}

type halfCloser interface {
	io.Writer
	CloseWrite() error
}

type notifying struct {
	io.ReadCloser
	closed func()
}

func (b *notifying) Close() error {
	defer b.closed()
	return b.ReadCloser.Close()
}
