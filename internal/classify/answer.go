package classify

// An Answer says whether the dependency itself gave an error, and whom it blames.
type Answer int

const (
	// NoAnswer means that the error has no HTTP status, and no code of gRPC's or a database's
	// other than those that an ended context gives.
	NoAnswer Answer = iota
	// BlamesServer is the answer of a dependency that is in trouble.
	BlamesServer
	// BlamesRequest is the answer of a dependency that works.
	BlamesRequest
)

// A verdict is what a code of gRPC's or a database's means. The zero value is for no code.
type verdict struct {
	known  bool
	class  Class
	answer Answer
}

var (
	passing     = verdict{true, Transient, BlamesServer} // a fault that may pass
	conflict    = verdict{true, Conflict, BlamesRequest}
	serverFault = verdict{true, Fatal, BlamesServer} // one that a retry will not mend
	badRequest  = verdict{true, Fatal, BlamesRequest}
	unanswered  = verdict{true, Fatal, NoAnswer} // the caller's context ended
)

func (t *traits) answer() Answer {
	switch {
	case t.status/100 == 4 && OfStatus(t.status) == Fatal:
		return BlamesRequest
	case t.status != 0:
		return BlamesServer
	case t.database.known:
		return t.database.answer
	}
	return t.rpc.answer
}
