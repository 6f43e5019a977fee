package classify

import (
	"context"
	"errors"
	"io"
)

// RolledBack reports whether err has a code by which a database says that it has ended the
// transaction without committing it, although the error is no Conflict.
func RolledBack(err error) bool {
	var t traits
	t.read(err)
	return t.database.rolledBack
}

// Unrecognized reports whether no rule of this package has anything to say about err. It shows
// no trouble with the network, no timeout and no ended context, and has no code with a known meaning.
func Unrecognized(err error) bool {
	var t traits
	t.read(err)
	switch {
	case t.class(err) != Fatal:
		return false
	case t.classIsFixed(), t.gaveUp, t.hasCycle(): // Fatal by a rule, and not for want of one
		return false
	case t.status != 0, t.rpc.known: // a service's answer
		return false
	case t.database.known && !t.database.unlisted:
		return false
	case t.op != nil, t.url != nil, t.network.permanent: // a network fault that will not pass
		return false
	case t.faultByType(), t.faultByText(err): // one that may pass, beside an unlisted code that decided the class
		return false
	}
	return !errors.Is(err, io.EOF) && !errors.Is(err, context.Canceled)
}
